"""Keys: seeds that follow from a run's seed, an epoch and a position."""

import zlib
from typing import Any

from samestep._base.objects.generators import seed_private
from samestep._native import ops

#: By the name of each use, its purpose and what it adds to position and slot; see csrc/order/key.h.
_USES = {name: numbers for name, *numbers in ops._key_uses()}


def make_key(use: str, seed: int, epoch: int = 0, position: int = 0, slot: int = 0) -> int:
    """Derives a key. Both `seed` and the result are signed, which is how they cross to C++.

    `slot` tells apart several keys of one use and position, such as those of a stream's lanes.
    """
    purpose, first_position, first_slot = _USES[use]
    return ops._key(purpose, seed, epoch, first_position + position, first_slot + slot)


def key_private(generator: Any, key: int, path: str) -> None:
    """Seeds a generator with a key of its own, made from `key` and its path."""
    slot = zlib.crc32(path.encode(errors="replace"))
    seed_private(generator, make_key("private generator", key, slot=slot))
