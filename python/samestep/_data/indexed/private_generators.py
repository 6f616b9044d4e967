"""Finds the generators that a dataset holds, and puts them under keys, like the global ones."""

import os
from itertools import islice
from types import FunctionType
from typing import Any

from samestep._base.objects.generators import KINDS, is_private
from samestep._base.objects.walk import Link, attributes_of, walk
from samestep._order.keys import key_private

#: How many objects, and names that are None, are watched for a generator that is made late.
_MOST_WATCHED = 200


class PrivateGenerators:
    """The generators that some objects hold. Each process looks for those of its own copies.

    It remembers references, not generators, so one that is replaced by another is still found. Each
    is keyed by its path, which unlike a running number does not depend on what else was found.
    """

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        #: For each generator, the reference that leads to it and its path.
        self._leaves: list[tuple[Link, str]] = []
        #: The references on the way to those, and what each led to after the last batch.
        self._ways: list[tuple[Link, Any]] = []
        #: Where a generator may yet be made: attributes by their number, and names that are None.
        self._sizes: list[tuple[dict[str, Any], int]] = []
        self._vacant: list[tuple[dict[str, Any], str]] = []
        #: The process and the epoch of the last walk.
        self._walked: tuple[int, int] | None = None
        #: Whether the walk found several generators in a container that it did not see all of.
        self.incomplete = False

    def __getstate__(self) -> dict[str, Any]:
        # The references are of no use in another process, which must walk its own copies.
        return vars(PrivateGenerators(**self._roots))

    def refresh(self, epoch: int) -> bool:
        """Looks again in a new process or epoch, or if the caller has replaced a transform.

        Returns whether this process has not fetched with these generators before.
        """
        process, walked = os.getpid(), self._walked
        if walked == (process, epoch) and all(link.follow() is led for link, led in self._ways):
            return False
        self._walked = process, epoch
        return self.find() or walked is None or walked[0] != process

    def find(self) -> bool:
        """Walks the objects, and returns whether that found a generator that was not known."""
        known = self.generators()
        found = list(walk(self._roots, KINDS, with_globals=True))
        nodes = [node for node in found if is_private(node.value)]
        self._leaves = [(node.links[-1], node.path) for node in nodes]
        owns = (attributes_of(n.value) for n in found if type(n.value) is not FunctionType)
        tables = list(islice((own for own in owns if own is not None), _MOST_WATCHED))
        self._sizes = [(table, len(table)) for table in tables]
        vacant = [(n.links[-1].holder, n.links[-1].key) for n in found[1:] if n.value is None]
        vacant += [(table, name) for table in tables for name in table if table[name] is None]
        self._vacant = vacant[:_MOST_WATCHED]
        self._ways = [(link, link.follow()) for node in nodes for link in node.links[:-1]]
        self.incomplete = sum(node.cut for node in nodes) > 1
        return not {id(node.value) for node in nodes} <= set(map(id, known))

    def find_new(self) -> bool:
        """Whether a fetch has made a generator. It walks only after a name has got a value."""
        grown = any(len(table) > size for table, size in self._sizes)
        if not (grown or any(table.get(name) is not None for table, name in self._vacant)):
            return False
        # A name that is None only now and then must not cause a walk each time.
        still = {(id(table), name) for table, name in self._vacant if table.get(name) is None}
        found = self.find()
        self._vacant = [(table, name) for table, name in self._vacant if (id(table), name) in still]
        return found

    def settle(self) -> None:
        """Call it after a fetch.

        Some transforms make a new generator in every call. Remember the new one, or each sample
        would walk the dataset again.
        """
        self._ways = [(link, link.follow()) for link, _ in self._ways]

    def generators(self) -> list[Any]:
        return [found for link, _ in self._leaves if is_private(found := link.follow())]

    def key(self, key: int) -> None:
        """Seeds each generator with a key of its own, made from that of the sample or batch."""
        for link, path in self._leaves:
            if is_private(generator := link.follow()):
                key_private(generator, key, path)
