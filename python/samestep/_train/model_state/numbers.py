"""Remembers which plain numbers of a module a forward pass has changed, so that a save has them.

Any other number is a setting, which a resumed program must be free to change.
"""

import weakref
from collections.abc import Mapping

from torch import nn

#: The names of such numbers, by the id of their module, which need not be hashable.
_changed: dict[int, set[str]] = {}


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def note_changed(module: nn.Module, name: str) -> None:
    if id(module) not in _changed:
        weakref.finalize(module, _changed.pop, id(module), None)
    _changed.setdefault(id(module), set()).add(name)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """The paths leave out what torch's wrappers add, as the names in a state do."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module"
    return {
        "".join(f"{part}." for part in path.split(".") if part and part not in wrappers): module
        for path, module in model.named_modules()
    }


def numbers_of(model: nn.Module) -> dict[str, float]:
    """Returns those numbers by their paths, such as "blocks.0.calls"."""
    return {
        path + name: vars(module)[name]
        for path, module in (_modules(model).items() if _changed else ())
        for name in sorted(_changed.get(id(module), ()))
        if is_number(vars(module).get(name))
    }


def set_numbers(model: nn.Module, numbers: Mapping[str, float]) -> None:
    """Puts back what numbers_of() gave. One whose module is gone is passed over."""
    modules = _modules(model) if numbers else {}
    for full, number in numbers.items():
        path, dot, name = full.rpartition(".")
        if (module := modules.get(path + dot)) is not None and is_number(getattr(module, name, 0)):
            vars(module)[name] = number
            note_changed(module, name)
