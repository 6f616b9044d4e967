"""Takes the digests by which a state knows its data. csrc/order/samples.h has the rules."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from samestep._loader.dataset_epoch import Told, WorkerEpoch
from samestep._loader.fetch import Fetcher
from samestep._loader.workers import Workers
from samestep._native import ops
from samestep._nested import children, digest
from samestep._objects.generators import SavedStates, module_level
from samestep._rng import as_in_a_worker


def _leaves(value: Any, depth: int = 16) -> Iterator[Any]:
    """Yields what a sample holds. A mapping's sequence may follow a set's, so it is sorted."""
    if (items := children(value)) is None:
        yield value
    elif depth > 0:
        for key in sorted(items, key=ascii) if isinstance(value, Mapping) else items:
            yield from _leaves(items[key], depth - 1)


def _is_text(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype.kind == "U"
    return is_array or isinstance(value, (str, os.PathLike))


def _digest_of(sample: Any) -> int:
    """Strings count only if the sample holds nothing else, since a path moves with the data."""
    leaves = [leaf for leaf in _leaves(sample) if leaf is not None]
    return digest([leaf for leaf in leaves if not _is_text(leaf)] or list(map(str, leaves)))


class _Digester:
    """Answers a list of indices with two digests of each sample, in a worker or in this process."""

    keys = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        # The keys must not depend on the loader's own `rng`, which a resumed run may change.
        gets_one = getattr(type(self.dataset), "__getitem__", None) not in (
            None,
            Dataset.__getitem__,
        )
        self.fetcher = Fetcher(loader, "sample" if gets_one else "batch", batched=False)
        self._epoch = WorkerEpoch(self.dataset)

    def _fetch(self, index: Any) -> int | None:
        def look(samples: Any) -> int:
            return _digest_of(samples[0] if self.fetcher.collates else samples)

        # The pass that needs this sample will report the error.
        with suppress(Exception):
            return int(self.fetcher((ops._sample_seed(), 0, 0, [index], 0, None), look))
        return None

    def __call__(self, request: tuple[list[Any], Told]) -> list[list[int | None]]:
        indices, told = request
        if told:
            self._epoch.catch_up(told)
        # Keys do not reach a generator in one of the dataset's modules, and training must find it
        # where it was.
        unkeyed = SavedStates(() if self.fetcher.inert else module_level(self.dataset))
        try:
            return [[self._fetch(index), self._fetch(index)] for index in indices]
        finally:
            unkeyed.restore()


def samples_text(loader: DataLoader[Any], indices: list[Any], epochs: tuple[Told, Any]) -> str:
    """Returns a state's field "samples". `epochs` is the result of DatasetEpoch.for_workers()."""
    digester, digests = _Digester(loader), []
    if loader.num_workers == 0 or digester.fetcher.inert:
        with as_in_a_worker():
            digests = digester((indices, ()))
    else:
        # A dataset that expects workers may open a file at its first sample, which they must not
        # inherit, or may need its worker_init_fn. If no worker can run, the first pass says why.
        with suppress(Exception):
            (digests,) = Workers(loader, digester, once=True).answer([(indices, epochs[0])], 0)
    labels = (f"{digest(index)} {epochs}" for index in indices)
    fields = [(label, both[0], both[1]) for label, both in zip(labels, digests, strict=False)]
    return ops._samples_text(f" {sys.version_info[:2]} {np.__version__}", fields)
