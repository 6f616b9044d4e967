"""Puts the global generators of torch, NumPy and `random` under a key."""

import ctypes
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy import ctypeslib
from numpy.random import MT19937
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from samestep._checks import seed_of
from samestep._native import ops

# This op runs for every sample. Calling its overload skips torch's search for one.
_key_twisters = ops._key_twisters.default  # type: ignore[attr-defined]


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
    return ops._key(int(purpose), seed, epoch, position, slot)


@lru_cache(maxsize=1)
def _twister_of(generator: Any) -> torch.Tensor | None:
    """The 624 words of NumPy's twister, in place: its own seeding takes ten times as long."""
    if type(generator) is not MT19937:
        return None
    words = ctypeslib.as_array((ctypes.c_int32 * 624).from_address(generator.ctypes.state_address))
    if not np.array_equal(words.view(np.uint32), generator.state["state"]["key"]):
        raise RuntimeError(
            f"samestep cannot seed NumPy {np.__version__}. Upgrade samestep, or use NumPy 2."
        )
    return torch.from_numpy(words)


def key_numpy_and_random(key: int, torch_too: bool = False) -> None:
    random.seed(key % 2**64)
    generator = get_bit_generator()
    if (words := _twister_of(generator)) is not None:
        np.random.seed(0)  # Only to reset its position and its spare normal draw.
    else:
        np.random.seed(key % 2**64)
        set_bit_generator(generator)  # This drops the spare draw.
        words = torch.empty(624, dtype=torch.int32, device="cpu")
    _key_twisters(key, words, torch_too)


def key_fetch(key: int) -> None:
    """Keys the CPU's generators, and sample_seed()."""
    current.key = key
    key_numpy_and_random(key, torch_too=True)


def key_caller(device: torch.device, key: int) -> None:
    ops._key_generators(device, key)
    key_numpy_and_random(key)


@contextmanager
def numpy_and_random_kept() -> Iterator[None]:
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # A list is restored far faster than an array.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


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
