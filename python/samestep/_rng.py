"""Puts the global generators of torch, NumPy and `random` under a key."""

import ctypes
import pickle
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import cache, lru_cache, partial, wraps
from typing import Any

import numpy as np
import torch
from numpy.random import MT19937
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from samestep._checks import seed_of
from samestep._native import library_path, ops
from samestep._signals import Block

# This is called for every sample, and an op would take several times as long to reach.
_key_twisters = ctypes.PyDLL(library_path).samestep_key_twisters
_key_twisters.argtypes = ctypes.c_uint64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool
_key_twisters.restype = None
#: The bytes of a Mersenne Twister: 624 words, and the index of the next.
_TWISTER_BYTES = 625 * 4
#: The generator behind the functions of `random`.
_RANDOM: Any = random.getstate.__self__  # type: ignore[attr-defined]


def _find_python_twister() -> int:
    """Returns the address of its twister, which follows the object's header, as checked here."""
    # Another thread may be drawing from that generator, so the check looks at one of its kind.
    header, twin = object.__basicsize__, random.Random(0)
    *words, index = twin.getstate()[1]
    if ctypes.string_at(id(twin) + header, _TWISTER_BYTES) != struct.pack("625I", index, *words):
        raise ImportError(
            f"samestep cannot seed `random` in Python {sys.version}. Upgrade samestep."
        )
    return id(_RANDOM) + header


_PYTHON_TWISTER = _find_python_twister()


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
    #: How many generators have asked the system for a seed under this key.
    unseeded = 0
    #: How many `random.Random` have been given a seed in keyed fetches, ever.
    generators_made = 0


current = _Current()


def make_key(purpose: Purpose, seed: int, epoch: int, position: int, slot: int = 0) -> int:
    """Derives a key. Both `seed` and the result are signed, which is how they cross to C++.

    `slot` is the formula's last word, which tells apart keys of one purpose and position. Callers
    put other numbers than a micro-batch's there, such as a lane; docs/formats.md lists them.
    """
    return ops._key(int(purpose), seed, epoch, position, slot)


@lru_cache(maxsize=1)
def _twister_of(generator: Any) -> int | None:
    """Returns the address of NumPy's Mersenne Twister, if the generator is one.

    C++ writes a key's words straight into it, because NumPy's own seeding takes ten times as long
    and is needed for every sample. That relies on NumPy's memory layout, so the bytes are first
    compared with what NumPy reports.
    """
    if type(generator) is not MT19937:
        return None
    address: int = generator.ctypes.state_address
    state = generator.state["state"]
    reported = np.append(state["key"], state["pos"]).astype(np.uint32).tobytes()
    if ctypes.string_at(address, _TWISTER_BYTES) != reported:
        raise RuntimeError(
            f"samestep cannot seed NumPy {np.__version__}. Upgrade samestep, or use NumPy 2."
        )
    return address


def key_numpy_and_random(key: int, torch_too: bool = False) -> None:
    """Seeds NumPy's global generator and `random` from a key; with `torch_too`, torch's CPU one."""
    key &= 0xFFFF_FFFF_FFFF_FFFF
    _RANDOM.gauss_next = None
    generator = get_bit_generator()
    if (twister := _twister_of(generator)) is None:
        np.random.seed(key)
    # Setting the generator again drops its cached normal draw, through which an earlier sample
    # would affect this one.
    set_bit_generator(generator)
    _key_twisters(key, _PYTHON_TWISTER, twister, torch_too)


@cache
def _key_unseeded_generators() -> None:
    """Makes `random.Random()` and NumPy's `default_rng()` take their seed from the key.

    That holds only while a keyed sample is fetched. Elsewhere they ask the system, as ever.
    """
    numpy_module: Any = np.random.bit_generator
    stock_seed, stock_bits = random.Random.seed, numpy_module.randbits

    def entropy(key: int) -> int:
        current.unseeded += 1
        return make_key(Purpose.PRIVATE, key, 0, 1, current.unseeded) % 2**64

    @wraps(stock_seed)
    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if current.key is not None:
            current.generators_made += a is not None
            a = entropy(current.key) if a is None else a
        stock_seed(generator, a, version)

    def randbits(count: int) -> Any:
        return stock_bits(count) if current.key is None else entropy(current.key)

    random.Random.seed, numpy_module.randbits = seed, randbits  # type: ignore[method-assign,assignment]


def key_fetch(key: int) -> None:
    """Seeds the CPU's global generators from a key, and makes sample_seed() return it."""
    _key_unseeded_generators()
    current.key, current.unseeded = key, 0
    key_numpy_and_random(key, torch_too=True)


def key_caller(device: torch.device, key: int) -> None:
    """Seeds the generators that the training loop draws from, including that of `device`."""
    ops._key_generators(device, key)
    key_numpy_and_random(key)


def _numpy_restorer() -> Callable[[], None]:
    """Returns a function that puts NumPy's global generator back as it is now.

    This runs for every batch, and get_state() would cost as much as keying eight samples.
    """
    generator = get_bit_generator()
    if (twister := _twister_of(generator)) is None:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    words = ctypes.string_at(twister, _TWISTER_BYTES)
    # NumPy makes normal draws in pairs. One that does not move the twister was the cached second.
    normal = np.random.standard_normal()
    cached = ctypes.string_at(twister, _TWISTER_BYTES) == words

    def restore() -> None:
        set_bit_generator(generator)
        if cached:
            np.random.set_state(("MT19937", [1] * 624, 0, 1, normal))  # type: ignore[arg-type]
        ctypes.memmove(twister, words, _TWISTER_BYTES)

    restore()
    return restore


def numpy_and_random_restorer() -> Callable[[], None]:
    """Returns a function that puts NumPy's global generator and `random` back as they are now."""
    restore_numpy, normal = _numpy_restorer(), _RANDOM.gauss_next
    words = ctypes.string_at(_PYTHON_TWISTER, _TWISTER_BYTES)

    def restore() -> None:
        restore_numpy()
        ctypes.memmove(_PYTHON_TWISTER, words, _TWISTER_BYTES)
        _RANDOM.gauss_next = normal

    return restore


@contextmanager
def numpy_and_random_kept() -> Iterator[None]:
    """Restores NumPy's global generator and `random` when the block ends."""
    restore = numpy_and_random_restorer()
    try:
        yield
    finally:
        restore()


class _Borrowed(threading.local):
    #: How many callers_generators_kept() blocks are open, and how to undo them all.
    depth = 0
    restore: Callable[[], Any]


_borrowed = _Borrowed()


@contextmanager
def callers_generators_kept(device: torch.device) -> Iterator[None]:
    """Restores the generators that key_caller() seeds. Blocks may end in any sequence."""
    if _borrowed.depth == 0:
        stack = ExitStack()
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(numpy_and_random_kept())
        _borrowed.restore = stack.close
    _borrowed.depth += 1
    try:
        yield
    finally:
        _borrowed.depth -= 1
        if _borrowed.depth == 0:
            _borrowed.restore()


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Gives the block one intra-op thread, and gives the caller its generators back afterwards.

    A worker process has one thread and generators of its own. Fetching in the caller's process must
    match that, or the samples' bits and the caller's later draws would depend on `num_workers`.
    A signal's handler waits meanwhile, since its checkpoint would hold the sample's generators.
    """
    with Block():
        state, key = torch.default_generator.get_state(), current.key
        restore, threads = numpy_and_random_restorer(), ops._set_own_threads(1)
        try:
            yield
        finally:
            restore()
            ops._set_own_threads(threads)
            torch.default_generator.set_state(state)
            current.key = key


def global_states() -> tuple[bytes, Any, Any]:
    """Returns the states of the global generators, in a form that `==` can compare."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return torch.default_generator.get_state().numpy().tobytes(), numpy_state, random.getstate()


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
