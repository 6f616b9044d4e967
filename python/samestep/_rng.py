"""Puts the global generators of torch, NumPy and `random` under a key."""

import ctypes
import pickle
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

# This op is called for every sample. Naming its overload skips torch's search for one.
_key_twisters = ops._key_twisters.default  # type: ignore[attr-defined]


class Purpose(IntEnum):
    """What a key is for. It is hashed into the key, so that two uses of one position differ.

    The numbers must equal those in C++; docs/formats.md lists them.
    """

    SAMPLE = 1
    BATCH = 2
    STEP = 3
    EPOCH = 4
    PRIVATE = 9
    INITIAL = 11


class _Current(threading.local):
    """The key that sample_seed() reports on this thread; None outside a keyed fetch."""

    key: int | None = None


current = _Current()
#: One entry for each as_in_a_worker() block that is open: the id of its thread.
borrowers: list[int] = []


def make_key(purpose: Purpose, seed: int, epoch: int, position: int, slot: int = 0) -> int:
    """Derives a key. Both `seed` and the result are signed, which is how they cross to C++.

    `slot` is the formula's last word, which tells apart keys of one purpose and position. Callers
    put other numbers than a micro-batch's there, such as a lane; docs/formats.md lists them.
    """
    return ops._key(int(purpose), seed, epoch, position, slot)


@lru_cache(maxsize=1)
def _twister_of(generator: Any) -> torch.Tensor | None:
    """Returns a tensor that shares the 624 words of NumPy's Mersenne Twister, if it uses one.

    C++ writes a key's words straight into it, because NumPy's own seeding takes ten times as long
    and is needed for every sample. That relies on NumPy's memory layout, so the words are first
    compared with those that NumPy reports.
    """
    if type(generator) is not MT19937:
        return None
    words = ctypeslib.as_array((ctypes.c_int32 * 624).from_address(generator.ctypes.state_address))
    if not np.array_equal(words.view(np.uint32), generator.state["state"]["key"]):
        raise RuntimeError(
            f"samestep cannot seed NumPy {np.__version__}. Upgrade samestep, or use NumPy 2."
        )
    return torch.from_numpy(words)


def key_numpy_and_random(key: int, torch_too: bool = False) -> None:
    """Seeds NumPy's global generator and `random` from a key; with `torch_too`, torch's CPU one."""
    random.seed(key % 2**64)
    generator = get_bit_generator()
    if (words := _twister_of(generator)) is not None:
        # C++ overwrites the words below. This call resets the rest: NumPy's index into them, and
        # its cached normal draw, through which earlier samples would affect this one.
        np.random.seed(0)
    else:
        np.random.seed(key % 2**64)
        # Setting the generator again drops the cached normal draw of an earlier sample.
        set_bit_generator(generator)
        # The op writes a twister's words in any case, and this generator has no use for them.
        words = torch.empty(624, dtype=torch.int32, device="cpu")
    _key_twisters(key, words, torch_too)


def key_fetch(key: int) -> None:
    """Seeds the CPU's global generators from a key, and makes sample_seed() return it."""
    current.key = key
    key_numpy_and_random(key, torch_too=True)


def key_caller(device: torch.device, key: int) -> None:
    """Seeds the generators that the training loop draws from, including that of `device`."""
    ops._key_generators(device, key)
    key_numpy_and_random(key)


@contextmanager
def numpy_and_random_kept() -> Iterator[None]:
    """Restores NumPy's global generator and `random` when the block ends."""
    numpy_state: Any = np.random.get_state(legacy=False)
    # NumPy restores the words far faster from a list than from an array.
    if numpy_state["bit_generator"] == "MT19937":
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Gives the block one intra-op thread, and gives the caller its generators back afterwards.

    A worker process has one thread and generators of its own. Fetching in the caller's process must
    match that, or the samples' bits and the caller's later draws would depend on `num_workers`.
    """
    state, key = torch.default_generator.get_state(), current.key
    threads = ops._set_own_threads(1)
    borrowers.append(thread := threading.get_ident())
    try:
        with numpy_and_random_kept():
            yield
    finally:
        borrowers.remove(thread)
        ops._set_own_threads(threads)
        torch.default_generator.set_state(state)
        current.key = key


def global_states() -> tuple[bytes, Any, Any]:
    """Returns the states of the global generators, in a form that `==` can compare."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return torch.default_generator.get_state().numpy().tobytes(), numpy_state, random.getstate()


def numpy_and_random_digest() -> int:
    """Returns a digest of those two generators, which means something in this process only."""
    return hash((pickle.dumps(np.random.get_state(legacy=False)), random.getstate()))


def set_global_states(states: tuple[bytes, Any, Any]) -> None:
    """Puts back what global_states() returned in this process."""
    torch.default_generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
    np.random.set_state(pickle.loads(states[1]))
    random.setstate(states[2])


def set_seed(seed: int) -> None:
    """Seeds torch on all devices, NumPy and `random`. Call it before you build the model.

    Args:
        seed: Any integer; it counts modulo 2^64. The rank is not mixed in.

    Raises:
        TypeError: If `seed` is not an integer.

    Example:
        >>> samestep.set_seed(0)
        >>> first = torch.rand(3)
        >>> samestep.set_seed(0)
        >>> torch.equal(torch.rand(3), first)
        True
    """
    seed = seed_of("set_seed", "seed", seed)
    ops._forget_shuffles()
    torch.manual_seed(seed)
    # NumPy refuses an integer seed above 32 bits, but takes a sequence of 32-bit words.
    np.random.seed(seed if seed < 2**32 else (seed & 0xFFFFFFFF, seed >> 32, 1))
    random.seed(seed)


def sample_seed() -> int:
    """Returns the key of the sample being fetched, to seed a generator of your own.

    Call it in a dataset's `__getitem__`. The global generators of torch's CPU, NumPy and `random`
    are keyed already, and do not need it. In `collate_fn` and `__getitems__` it gives the batch's
    key.

    Returns:
        An integer from 0 to 2^64 - 1 that depends on the seed, the epoch and the position, and not
            on the rank or worker.

    Raises:
        RuntimeError: If no prepared loader is fetching here, or if it has `rng=None`.

    Example:
        >>> class Noisy(torch.utils.data.Dataset):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         generator = torch.Generator().manual_seed(samestep.sample_seed())
        ...         return index + torch.rand((), generator=generator)
        >>> loader = samestep.prepare(DataLoader(Noisy(), batch_size=2), seed=0)
        >>> torch.equal(next(iter(loader)), loader.batch_at(0, 0))
        True
    """
    if current.key is None:
        raise RuntimeError(
            "sample_seed: no keyed sample is being fetched here. Call it in a dataset's "
            "__getitem__, and load through samestep.prepare() with rng='sample' or 'batch'."
        )
    return current.key % 2**64
