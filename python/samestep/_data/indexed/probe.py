"""Fetches a few samples in prepare(). csrc/order/samples.h has the rules.

Their digests let a state and the other ranks recognize the data. Each is fetched twice, which shows
whether the dataset is a function of index and key.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from samestep._base.nested import children, digest, rebuilt
from samestep._base.objects.copies import safe_copy
from samestep._base.objects.generators import SavedStates
from samestep._base.objects.walk import MOST_ITEMS
from samestep._data.indexed.dataset_epoch import GivenEpochs, WorkerEpoch
from samestep._data.indexed.fetch import Fetcher, Request, gets_one
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.fetch_keys import as_in_a_worker
from samestep._data.loader.workers import Workers
from samestep._native import ops

#: The number of samples that are taken from an order of the caller's own, and that are collated.
PROBED = 4

_UNKEYED = (
    "prepare: one batch came out in two ways, and with rng=None nothing is keyed. Batches would "
    "differ after a resume or with other workers. Pass rng='sample', or accept this with "
    "check=False."
)
_INCOMPLETE = (
    f"prepare: the dataset holds generators in a container of over {MOST_ITEMS} items, and only "
    "those in the first ones are keyed. The other samples would differ after a resume or with "
    "other workers. Share one generator, or seed them from sample_seed() and pass check=False."
)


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


def _digests_of(sample: Any) -> tuple[int, int]:
    """Returns the digest for a state, and that of all the sample.

    In the first, strings count only if the sample holds nothing else, since paths move.
    """
    leaves = [leaf for leaf in _leaves(sample) if leaf is not None]
    others = [leaf for leaf in leaves if not _is_text(leaf)]
    return digest(others or list(map(str, leaves))), digest(leaves)


def _copied(value: Any, depth: int = 16) -> Any:
    """Returns a copy for `collate_fn`, which might otherwise change the dataset's own objects."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.copy() if isinstance(value, np.ndarray) else value.clone()
    if (items := children(value)) is None or depth == 0:
        return safe_copy(value)
    return rebuilt(value, {key: _copied(item, depth - 1) for key, item in items.items()})


def _twice(fetch: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns two results of `fetch`, or two Nones if it raises.

    An error is not reported here. The pass that needs the sample will meet it, and say where.
    """
    with suppress(Exception):
        return fetch(), fetch()
    return None, None


class Prober:
    """Answers with two digests of each sample and any refusal, in a worker or in this process."""

    keys = True

    def __init__(
        self,
        loader: DataLoader[Any],
        kernels: FetchKernels,
        rng: str | None,
        batched: bool,
        indices: Any,
        batch: Any,
    ) -> None:
        """`indices` are those of the single samples, and `batch` those of a small batch."""
        self.dataset, self.indices, self._batch = loader.dataset, indices, batch
        # The keys must not depend on the loader's own `rng`, which a resumed run may change.
        self.single = Fetcher(loader, "sample" if gets_one(self.dataset) else "batch")
        self._whole = Fetcher(loader, rng, batched)
        self.kernels: FetchKernels | None = kernels
        self._epoch = WorkerEpoch(self.dataset, kernels)

    @staticmethod
    def _request(indices: list[Any]) -> Request:
        return ops._sample_seed(), 0, 0, indices, 0, None

    def _sample(self, index: Any) -> tuple[Any, Any]:
        def look(samples: Any) -> tuple[int, int]:
            return _digests_of(samples[0] if self.single.collates else samples)

        return _twice(lambda: self.single(self._request([index]), look))

    def _batch_refusal(self, indices: list[Any]) -> str:
        fetcher = self._whole
        own = fetcher.collate not in (default_collate, default_convert)
        if not (own or (fetcher.rng != "sample" and not fetcher.inert)):
            return ""
        # Without keys, the fetcher does not look after the private generators.
        unkeyed = SavedStates(() if fetcher.keys else self.single.private.generators())

        def look(samples: Any) -> int:
            return digest(fetcher.collate(_copied(samples)))

        first, second = _twice(lambda: fetcher(self._request(indices), look))
        unkeyed.restore()
        if first == second:
            return ""
        return ops._unrepeatable("collate_fn" if own else "a batch") if fetcher.keys else _UNKEYED

    def __call__(self, told: GivenEpochs) -> tuple[list[list[int | None]], str]:
        if told:
            self._epoch.catch_up(told)
        pairs = list(map(self._sample, self.indices))
        differing = [i for i, (a, b) in zip(self.indices, pairs, strict=True) if a != b]
        if differing:
            what = f"dataset index {differing[0]!r:.80}"
            refusal = ops._unrepeatable(what.encode(errors="backslashreplace"))
        else:
            refusal = self._batch_refusal(self._batch)
        if self._whole.keys and self.single.private.incomplete:
            refusal = _INCOMPLETE
        return [[one and one[0] for one in pair] for pair in pairs], refusal


def probe(
    loader: DataLoader[Any], prober: Prober, told: GivenEpochs, callers_epochs: list[int | None]
) -> tuple[str, str]:
    """Returns a state's field "samples", and a refusal or "".

    The last two arguments are the dataset's epochs, which decide a sample besides its index.
    """
    digests: list[list[int | None]] = []
    refusal = ""
    if loader.num_workers == 0 or not prober.single.runs_callers_code():
        with as_in_a_worker(prober.kernels):
            digests, refusal = prober(())
    else:
        # A dataset that expects workers may open a file at its first sample, which they must not
        # inherit, or may need its worker_init_fn. If no worker can run, the first pass says why.
        with suppress(Exception):
            ((digests, refusal),) = Workers(loader, prober, once=True).answer([told], 0)
    labels = (f"{digest(index)} {(told, callers_epochs)}" for index in prober.indices)
    fields = [(own, both[0], both[1]) for own, both in zip(labels, digests, strict=False)]
    return ops._samples_text(f" {sys.version_info[:2]} {np.__version__}", fields), refusal
