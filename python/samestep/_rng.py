"""Puts the global generators of torch, NumPy and `random` under a key."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

from samestep._checks import seed_of, signed
from samestep._native import ops

_key_cpu_generator = ops._key_cpu_generator


class Purpose(IntEnum):
    SAMPLE = 1
    BATCH = 2
    STEP = 3
    EPOCH = 4


class _Current(threading.local):
    key: int | None = None


current = _Current()


def make_key(purpose: Purpose, seed: int, epoch: int, position: int, slot: int = 0) -> int:
    """As a signed integer, which is how keys cross to C++."""
    key: int = ops._key(int(purpose), signed(seed), epoch, position, slot)
    return key


def key_numpy_and_random(key: int) -> None:
    key %= 2**64
    random.seed(key)
    # Both are the same twister, seeded the same way; the third word parts their sequences.
    np.random.seed((key & 0xFFFFFFFF, key >> 32, 1))


def key_fetch(key: int) -> None:
    """Keys the CPU's generators, and sample_seed()."""
    current.key = key
    _key_cpu_generator(key)
    key_numpy_and_random(key)


def key_caller(device: torch.device, key: int) -> None:
    ops._key_generators(str(device), key)
    key_numpy_and_random(key)


@contextmanager
def numpy_and_random_kept() -> Iterator[None]:
    states = np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Runs on one intra-op thread, and gives the caller its generators back afterwards."""
    state, key = torch.default_generator.get_state(), current.key
    threads = ops._set_own_threads(1)
    try:
        with numpy_and_random_kept():
            yield
    finally:
        ops._set_own_threads(threads)
        torch.default_generator.set_state(state)
        current.key = key


def set_seed(seed: int) -> None:
    """Seeds torch on all devices, NumPy and `random`. Any integer counts, modulo 2^64."""
    seed = seed_of("set_seed", "seed", seed)
    torch.manual_seed(seed)
    np.random.seed(seed if seed < 2**32 else (seed & 0xFFFFFFFF, seed >> 32, 1))
    random.seed(seed)


def sample_seed() -> int:
    """The key of the sample being fetched, from 0 to 2^64 - 1, for private generators."""
    if current.key is None:
        raise RuntimeError(
            "sample_seed: no keyed sample is being fetched here. Call it in a dataset's "
            "__getitem__, and load through samestep.prepare() with rng='sample' or 'batch'."
        )
    return current.key % 2**64
