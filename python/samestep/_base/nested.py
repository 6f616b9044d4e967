"""Walks batches: dicts, lists, tuples, named tuples, dataclasses and other mappings."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from samestep._native import ops

_PLAIN = (str, bytes, int, float, bool, complex, type(None))


def children(value: Any) -> dict[Any, Any] | None:
    """Returns a container's items by index or name, or None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    """Returns a container of the type of `value` that holds `items`, as children() gives them."""
    if type(value) is dict:
        return items
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), items.values())
    if isinstance(value, (list, tuple)):
        return type(value)(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(items)  # type: ignore[call-arg]
    clone = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, MutableMapping):
            clone[key] = item
        else:
            # A frozen dataclass would refuse a plain assignment.
            object.__setattr__(clone, key, item)
    return clone


def map_tensors(function: Callable[[Any], Any], value: Any, *, movables: bool = False) -> Any:
    """Applies `function` to every tensor in a nested value.

    With `movables`, it also applies to other objects that have a `.to()`. A container in which
    nothing changes is returned as it is, so its type need not be one that can be rebuilt.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, _PLAIN):
        return value
    # Prefer an object's own .to() to walking its items. A PackedSequence, for example, is a tuple
    # of tensors of which one must stay on the CPU.
    if movables and not isinstance(value, Mapping) and callable(getattr(value, "to", None)):
        moved = function(value)
        return value if moved is None else moved
    items = children(value)
    if items is None:
        return value
    mapped = {key: map_tensors(function, item, movables=movables) for key, item in items.items()}
    return value if all(mapped[key] is items[key] for key in items) else rebuilt(value, mapped)


def to_device(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=device.type != "cpu")
        return value.to(device)

    return map_tensors(move, batch, movables=True)


def _flatten(value: Any, tensors: list[torch.Tensor], words: list[str], depth: int) -> None:
    """Adds a value's tensors to `tensors`, and a description of all the rest to `words`.

    Nothing may depend on the process, so a set is described by its items' sorted digests.
    Containers below a depth of 16 are left out, so that one which holds itself has a digest too.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    elif type(value) in _PLAIN or (type(value) is list and all(type(v) is int for v in value)):
        words.append(ascii(value))
    elif isinstance(value, (set, frozenset)):
        words.append(str(sorted(digest(item) for item in value)))
    elif depth > 16:
        return
    elif (items := children(value)) is not None:
        words.append("(")
        for key, item in items.items():
            words.append(ascii(key) if type(key) in _PLAIN else "")
            _flatten(item, tensors, words, depth + 1)
        words.append(")")
    elif hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        array = np.asarray(value)
        words.append(f"{array.dtype}{array.shape}")
        if array.dtype.hasobject:
            _flatten(array.tolist(), tensors, words, depth + 1)
        else:
            tensors.append(torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), np.uint8)))
    elif isinstance(value, _PLAIN):
        words.append(ascii(value))
    else:
        # Describe an unknown object by its type and its tensors alone. Its repr may hold an
        # address, and its other attributes anything, so equal samples would get different digests.
        words.append(type(value).__name__)
        for item in getattr(value, "__dict__", {}).values():
            if isinstance(item, (torch.Tensor, np.ndarray)):
                _flatten(item, tensors, words, depth + 1)


def digest(value: Any) -> int:
    """Returns a signed 64-bit hash of a value's contents that is equal in every process."""
    tensors: list[torch.Tensor] = []
    words: list[str] = []
    _flatten(value, tensors, words, 0)
    return ops._digest_all(tensors, " ".join(words))


def digest_text(value: Any) -> str:
    """Returns the digest as states hold it: "h" and 16 hexadecimal digits."""
    return f"h{digest(value) % 2**64:016x}"
