"""Puts the caller's dataset code under the key of the sample that it is making."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import numpy as np
import torch

from samestep._base.generators import key_numpy_and_random, numpy_and_random_restorer
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._distributed.signals import Block
from samestep._native import ops
from samestep._order.keys import make_key


class _Current(threading.local):
    """The key that sample_seed() reports on this thread; None outside a keyed fetch."""

    key: int | None = None
    #: How many generators have asked the system for a seed under this key.
    unseeded = 0
    #: How many `random.Random` have been given a seed in keyed fetches, ever.
    generators_made = 0


current = _Current()


@cache
def _key_unseeded_generators() -> None:
    """Makes `random.Random()` and NumPy's `default_rng()` take their seed from the key.

    That holds only while a keyed sample is fetched. Elsewhere they ask the system, as ever.
    """
    numpy_module: Any = np.random.bit_generator
    stock_seed, stock_bits = random.Random.seed, numpy_module.randbits

    def entropy(key: int) -> int:
        current.unseeded += 1
        return make_key("unseeded generator", key, slot=current.unseeded) % 2**64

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


@contextmanager
def as_in_a_worker(kernels: FetchKernels | None) -> Iterator[None]:
    """Gives the block one intra-op thread, and gives the caller its generators back afterwards.

    A worker process has one thread and generators of its own. Fetching in the caller's process must
    match that, or the samples' bits and the caller's later draws would depend on `num_workers`.
    A signal's handler waits meanwhile, since its checkpoint would hold the sample's generators.
    The block computes with `kernels`, or if those are None with whichever are in force.
    """
    with Block(), nullcontext() if kernels is None else kernels.in_force():
        state, key = torch.default_generator.get_state(), current.key
        restore, threads = numpy_and_random_restorer(), ops._set_own_threads(1)
        try:
            yield
        finally:
            restore()
            ops._set_own_threads(threads)
            torch.default_generator.set_state(state)
            current.key = key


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
