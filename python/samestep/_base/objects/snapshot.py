"""A record of what a sampler or a stream remembers, to notice a change."""

import queue
import socket
from collections import deque
from collections.abc import Iterator
from multiprocessing import queues
from typing import Any

import numpy as np
import torch

from samestep._base.objects.copies import MOST_COPIED, is_vector
from samestep._base.objects.generators import KINDS, SavedStates, is_private
from samestep._base.objects.walk import attributes_of, is_open, own_classes, walk

_SOURCES = (Iterator, queue.Queue, queue.SimpleQueue, queues.Queue, socket.socket)
_NUMBERS = (bool, int, float, str)


def _contents(holder: Any) -> Any:
    """Returns a flat copy of what a container or a vector holds."""
    if isinstance(holder, dict):
        return [*holder.keys(), *holder.values()]
    if isinstance(holder, (list, deque)):
        return list(holder)
    return holder.detach().clone() if isinstance(holder, torch.Tensor) else holder.copy()


def _unchanged(holder: Any, saved: Any) -> bool:
    if isinstance(holder, (np.ndarray, torch.Tensor)):
        # A NaN differs from itself, and is no change.
        return holder.shape == saved.shape and bool(((holder == saved) | (saved != saved)).all())
    now = _contents(holder)
    pairs = zip(now, saved, strict=False)
    return len(now) == len(saved) and all(
        a is b or (type(a) is type(b) and type(a) in _NUMBERS and a == b) for a, b in pairs
    )


class Snapshot:
    """The present attributes, containers, vectors and generators of an object and of what it holds.

    Instances of `closed`, such as a sampler's dataset, are left out, and so are models. Of a class,
    only the numbers count.
    """

    def __init__(self, root: Any, closed: tuple[type, ...] = ()) -> None:
        closed += (type, torch.nn.Module)
        nodes = walk(root, closed + KINDS)
        found = [node.value for node in nodes]
        values = [value for value in found if not issubclass(type(value), closed)]
        #: Whether it holds an iterator, a file or a queue, whose reading cannot be undone.
        self.holds_a_source = any(issubclass(type(value), _SOURCES) for value in values)
        classes = [b for kind in found if issubclass(type(kind), type) for b in own_classes(kind)]
        self._counters = [(c, k, v) for c in classes for k, v in vars(c).items() if type(v) is int]
        self._generators = SavedStates(filter(is_private, values))
        self._saved: list[tuple[Any, Any]] = []
        room = MOST_COPIED
        for value in values:
            mutable = is_vector(value) or type(value) in (dict, list, deque)
            holder = value if mutable else attributes_of(value) if is_open(value) else None
            if holder is not None and len(holder) <= room:
                room -= len(holder)
                self._saved.append((holder, _contents(holder)))

    def drew(self) -> bool:
        return self._generators.moved()

    def changed(self) -> bool:
        counted = any(vars(kind).get(name) is not count for kind, name, count in self._counters)
        return self.drew() or counted or not all(_unchanged(*pair) for pair in self._saved)
