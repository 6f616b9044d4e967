"""Notices that the program has changed the dataset, of which each worker has only a copy."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset

from samestep._base.objects.generators import KINDS
from samestep._base.objects.walk import attributes_of, is_open, walk

#: How many objects are searched for datasets and transforms, and how many of those are watched.
_MOST_SEARCHED, _MOST_WATCHED = 2000, 100
_PLAIN = (bool, int, float, str, bytes, tuple)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or type(a) not in _PLAIN:
        return a is b
    return len(a) == len(b) and all(map(_same, a, b)) if type(a) is tuple else bool(a == b)


class AttributeWatch:
    """Watches the attributes of a dataset, of `collate_fn`, and of the datasets and callable
    objects in them, such as transforms. It sees assignments, and nothing inside a container.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._roots = dataset, collate
        self._tables: list[dict[str, Any]] = []
        self._values: list[Any] = []
        self._changed = True

    def _now(self) -> list[Any]:
        return list(chain.from_iterable([table.values() for table in self._tables]))

    def _look(self) -> None:
        now, before = self._now(), self._values
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            self._changed |= len(now) != len(before) or not all(map(_same, now, before))
            self._values = now

    def take(self) -> bool:
        """Returns whether anything has changed since the last call, or if this is the first."""
        self._look()
        changed, self._changed = self._changed, False
        if changed:
            found = (node.value for node in islice(walk(self._roots, KINDS), _MOST_SEARCHED))
            tables = (attributes_of(value) for value in found if self._is_watched(value))
            self._tables = list(islice((t for t in tables if t is not None), _MOST_WATCHED))
            self._values = self._now()
        return changed

    def _is_watched(self, value: Any) -> bool:
        works = callable(value) and not isinstance(value, (type, FunctionType))
        return is_open(value) and (works or value is self._roots[0] or isinstance(value, Dataset))

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """For what samestep itself does to the dataset, which the workers do to their copies."""
        self._look()
        try:
            yield
        finally:
            self._values = self._now()
