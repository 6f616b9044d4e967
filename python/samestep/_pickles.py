"""Keeps pickles readable, although the package's private modules move.

A pickle names the module of each class in it. New pickles name only `samestep` itself. For those
that are stored already, one table gives the modules that they name.
"""

import sys
from types import ModuleType
from typing import Any

from samestep._data.build import assemble
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import checked_options
from samestep._data.loader.step import Batch
from samestep._data.streams.place import Place
from samestep._data.text.collator import AdditiveMask, PackedCollator
from samestep._data.text.packed import NoCache, Packed, Row
from samestep._order.layout import Layout
from samestep._train.ddp import UnprefixedDDP, unwrap


def _stored_order(maker: str, *arguments: Any) -> tuple[Any, ...]:
    """Returns the call that makes a stored sampler's order today."""
    if maker == "_block":
        return "_random", *arguments[:3], "block", *arguments[3:]
    if maker == "_random":
        return maker, *arguments, None, None
    # A mixture whose sources have not grown was stored without their initial sizes.
    lacks_sizes = maker == "_mixture" and len(arguments) == 3
    return maker, *arguments, *(arguments[:1] if lacks_sizes else ())


class _StoredOptions:
    """A stored loader has its options as a named tuple, with these fields."""

    FIELDS = (
        "seed order use_seedable_sampler split_batches even_batches dispatch_batches "
        "slice_fn_for_dispatch rng seed_steps device lanes check on_error max_skipped"
    )

    def __new__(cls, *values: Any) -> Any:
        return checked_options("prepare", dict(zip(cls.FIELDS.split(), values, strict=False)))


#: The modules that stored pickles name, each with what it had besides the public classes.
_STORED_MODULES: dict[str, dict[str, Any]] = {
    "_collator": {},
    "_data.layout": {"Layout": Layout},
    "_data.packing": {},
    "_data.samplers": {"NativeOrder": _stored_order},
    "_data.shard": {},
    "_data.step": {"Batch": Batch},
    "_group": {"_found_again": lambda *plain: plain},
    "_guard": {},
    "_loader.options": {"Options": _StoredOptions},
    "_loader.step": {"Batch": Batch},
    "_model": {"_SameKeys": UnprefixedDDP},
    "_packing": {},
    "_prepare.build": {"assemble": assemble},
    "_samplers.layout": {"Layout": Layout},
    "_samplers.samplers": {"NativeOrder": _stored_order},
    "_samplers.shard": {},
    "_streams.place": {"Place": Place},
    "_token_files": {},
    "_trace.context": {},
    "_warning": {},
}


def name_classes_for_pickles(public: dict[str, Any]) -> None:
    """Call it once, with what the package exports."""
    classes = {name: item for name, item in public.items() if isinstance(item, type)}
    for kind in classes.values():
        kind.__module__ = "samestep"
    # A pickle must name these too, so each becomes a private member of something public.
    members = (PreparedLoader, assemble), (Packed, NoCache), (Packed, Row), (unwrap, UnprefixedDDP)
    for owner, member in (*members, (PackedCollator, AdditiveMask)):
        name = f"_{member.__name__}"
        member.__module__, member.__qualname__ = "samestep", f"{owner.__name__}.{name}"
        setattr(owner, name, member)

    for name, private in _STORED_MODULES.items():
        # Python imports a module's package first, so that must be there too.
        for path in f"samestep.{name.partition('.')[0]}", f"samestep.{name}":
            sys.modules.setdefault(path, ModuleType(path))
        vars(sys.modules[path]).update(classes, **private)
