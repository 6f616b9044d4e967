"""Copies a sampler or a stream, so that it can be read aside without moving the caller's own."""

import copy
from collections import OrderedDict, defaultdict, deque
from types import MethodType
from typing import Any

import numpy as np
import torch

from samestep._base.objects.generators import is_private
from samestep._base.objects.walk import MOST_DEPTH, MOST_ITEMS, attributes_of, is_open

#: The longest vector that is copied. One beyond that is data, and is shared.
MOST_COPIED = 2**25
#: The bit of a class's `__flags__` that tells that it was not defined in C.
_HEAP_TYPE = 1 << 9


def is_vector(value: Any) -> bool:
    """Whether it is an array that a sampler might shuffle or update in place."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "biuf" and value.flags.writeable
    is_tensor = type(value) is torch.Tensor
    return is_tensor and value.ndim == 1 and value.layout == torch.strided and not value.is_meta


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all that it has, and it frees nothing that a copy would share."""
    kind: Any = type(value)
    return (
        bool(kind.__flags__ & _HEAP_TYPE)
        and kind.__new__ is object.__new__
        and attributes_of(value) is not None
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not hasattr(kind, "__del__")
    )


def safe_copy(root: Any, closed: tuple[type, ...] = ()) -> Any:
    """Returns a copy with its own attributes, containers, vectors and generators.

    Unlike `copy.deepcopy`, it runs none of the caller's code and never fails. It shares models,
    files, instances of `closed`, and the items of long containers.
    """
    closed, copies = (*closed, torch.nn.Module), dict[int, Any]()

    def copied(value: Any, depth: int) -> Any:
        kind = type(value)
        if id(value) in copies or depth > MOST_DEPTH:
            return copies.get(id(value), value)
        if is_private(value):
            copies[id(value)] = copy.deepcopy(value)
        elif is_vector(value) and len(value) <= MOST_COPIED:
            copies[id(value)] = value.copy() if kind is np.ndarray else value.detach().clone()
        elif kind is MethodType:
            return MethodType(value.__func__, copied(value.__self__, depth + 1))
        elif kind is tuple and len(value) <= MOST_ITEMS:
            return tuple(copied(item, depth + 1) for item in value)
        elif kind in (list, deque, set, dict, OrderedDict, defaultdict):
            other = copies[id(value)] = value.copy()
            if kind is not set and len(value) <= MOST_ITEMS:
                for key in value if isinstance(value, dict) else range(len(value)):
                    other[key] = copied(value[key], depth + 1)
        elif not issubclass(kind, closed) and is_open(value) and _is_plain_object(value):
            other = copies[id(value)] = object.__new__(kind)
            vars(other).update({k: copied(item, depth + 1) for k, item in vars(value).items()})
        return copies.get(id(value), value)

    return copied(root, 0)
