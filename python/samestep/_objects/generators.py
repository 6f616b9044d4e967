"""Finds the generators that a dataset holds, and puts them under keys, like the global ones."""

import os
import random
import zlib
from collections.abc import Iterable
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, RandomState

from samestep._native import ops
from samestep._objects.walk import Link, attributes_of, walk
from samestep._rng import Purpose, make_key

KINDS = (Generator, RandomState, random.Random, torch.Generator)
#: Taken before any fetch has replaced it.
_seed_random = random.Random.seed
#: How many objects, and names that are None, are watched for a generator that is made late.
_MOST_WATCHED = 200


def is_private(value: Any) -> bool:
    """Tells whether it is a generator that can be seeded, and is none of the global ones."""
    kind = type(value)
    if not issubclass(kind, KINDS) or issubclass(kind, random.SystemRandom):
        return False
    if issubclass(kind, (Generator, RandomState)):
        return value._bit_generator is not vars(np.random.mtrand)["_rand"]._bit_generator
    return value is not torch.default_generator and value is not vars(random)["_inst"]


def state_of(generator: Any) -> Any:
    if isinstance(generator, Generator):
        return generator.bit_generator.state
    if isinstance(generator, RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    else:
        generator.set_state(state)


def _equal(a: Any, b: Any) -> bool:
    """Compares two states of one generator, which may hold arrays or be tensors."""
    if isinstance(a, dict):
        return all(_equal(a[name], b[name]) for name in a)
    return bool((a == b).all() if isinstance(a, (np.ndarray, torch.Tensor)) else a == b)


class SavedStates:
    """The states that some generators have at present."""

    def __init__(self, generators: Iterable[Any]) -> None:
        self._saved = [(generator, state_of(generator)) for generator in generators]

    def moved(self) -> bool:
        """Tells whether anything has drawn from one of them since."""
        return not all(_equal(state, state_of(generator)) for generator, state in self._saved)

    def restore(self) -> None:
        for generator, state in self._saved:
            _set_state(generator, state)


def _key(generator: Any, key: int) -> None:
    """Seeds a generator from a signed key, as docs/formats.md tells."""
    if isinstance(generator, torch.Generator):
        ops._key_generator(generator, key)
    elif isinstance(generator, random.Random):
        _seed_random(generator, key % 2**64)
    elif isinstance(generator, Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key % 2**64).state
    elif type(generator._bit_generator) is np.random.MT19937:
        generator.seed(divmod(key % 2**64, 2**32))
    else:
        state = type(generator._bit_generator)(key % 2**64).state
        generator.set_state({**state, "has_gauss": 0, "gauss": 0.0})


def key_private(generator: Any, key: int, path: str) -> None:
    """Seeds a generator with a key of its own, made from `key` and its path."""
    _key(generator, make_key(Purpose.PRIVATE, key, 0, 0, zlib.crc32(path.encode(errors="replace"))))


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
        return {
            **vars(self),
            **dict.fromkeys(("_leaves", "_ways", "_sizes", "_vacant"), ()),
            "_walked": None,
        }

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
        """Accepts what a fetch has replaced, lest one that always does cause a walk each time."""
        self._ways = [(link, link.follow()) for link, _ in self._ways]

    def generators(self) -> list[Any]:
        return [found for link, _ in self._leaves if is_private(found := link.follow())]

    def key(self, key: int) -> None:
        """Seeds each generator with a key of its own, made from that of the sample or batch."""
        for link, path in self._leaves:
            if is_private(generator := link.follow()):
                key_private(generator, key, path)
