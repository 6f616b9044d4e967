"""Passes a loader's epoch on to a map-style dataset that has set_epoch().

To make those calls is to steer the dataset. DatasetEpoch steers it in the caller's process, and
WorkerEpoch repeats the calls on each worker's copy. A loader does not steer a dataset whose `epoch`
attribute the caller has changed, since the caller evidently calls set_epoch() itself.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.fetch_keys import as_in_a_worker, key_fetch
from samestep._order.keys import make_key

#: For each dataset that has set_epoch(): the seed and epoch that it was told last, if any.
GivenEpochs = tuple[tuple[int, int] | None, ...]
#: Counts up, to tell which of two events came first.
_clock = itertools.count()


def _listeners(dataset: Any) -> Iterator[Any]:
    """Yields the dataset if it has set_epoch(), and else those inside torch's own wrappers."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from _listeners(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _listeners(part)


def _epoch_attribute(dataset: Any) -> int | None:
    """Returns the dataset's `epoch` attribute, which may also be a tensor or a shared value."""
    epoch: Any = getattr(dataset, "epoch", None)
    with suppress(TypeError, ValueError, RuntimeError):
        return int(getattr(epoch, "value", epoch))
    return None


def _tell(dataset: Any, kernels: FetchKernels, seed: int, epoch: int) -> None:
    """Calls set_epoch() under a key, so that what it draws is the same in every process."""
    with as_in_a_worker(kernels):
        key_fetch(make_key("dataset epoch", seed, epoch))
        dataset.set_epoch(epoch)


@dataclass
class _DatasetRecord:
    """What all loaders know of one dataset, which a training and an evaluation loader may share."""

    #: The dataset's `epoch` attribute after samestep's last call. If it is now anything else, the
    #: caller sets the epoch, and samestep leaves the dataset alone.
    our_epoch: int | None
    #: The seed and the epoch that it was given last, and the tick of _clock at which that was.
    told: tuple[int, int] | None = None
    time: int = -1
    #: The shuffled loaders over it. While there is one, an unshuffled loader does not steer it.
    trainers: "weakref.WeakSet[DatasetEpoch]" = field(default_factory=weakref.WeakSet)


_records: dict[int, _DatasetRecord] = {}


def _record_of(dataset: Any) -> _DatasetRecord:
    """Returns the record that all loaders over this dataset share, and makes it if need be."""
    if (record := _records.get(id(dataset))) is None:
        # A dataset that arrives in a later epoch than 0 has been moved there by the caller. It gets
        # a `our_epoch` of 0, which differs from its attribute, so it is left alone. None, 0 and a
        # negative value such as -1 are what a new dataset may have, and are kept.
        shown = _epoch_attribute(dataset)
        record = _DatasetRecord(shown and min(shown, 0))
        # A dataset that allows no weak reference gets a record that is not shared. Its id could
        # otherwise outlive it, and be taken for another dataset's.
        with suppress(TypeError):
            weakref.finalize(dataset, _records.pop, id(dataset), None)
            _records[id(dataset)] = record
    return record


class WorkerEpoch:
    """Travels with a worker's copy of the dataset, and keeps it in the original's epoch."""

    def __init__(self, dataset: Any, kernels: FetchKernels) -> None:
        self.kernels = kernels
        self.datasets = list({id(one): one for one in _listeners(dataset)}.values())
        self.told: GivenEpochs = (None,) * len(self.datasets)

    def catch_up(self, told: GivenEpochs) -> None:
        """Repeats on this copy the calls of set_epoch() that it has missed."""
        for dataset, old, new in zip(self.datasets, self.told, told, strict=True):
            if new is not None and new != old:
                _tell(dataset, self.kernels, *new)
        self.told = told


class DatasetEpoch:
    """Steers the dataset in the caller's process.

    It calls set_epoch() when the loader's epoch changes, and not when a pass starts. So a caller
    who sets the dataset's epoch before each pass has the last word. `evaluates` is true for a
    loader that does not shuffle.
    """

    def __init__(self, copies: WorkerEpoch, evaluates: bool) -> None:
        self._copies, self._evaluates = copies, evaluates
        self._records = [_record_of(dataset) for dataset in copies.datasets]
        #: The loader's epoch at the last follow(), and the tick of _clock at which that ended.
        self._epoch, self._time = 0, next(_clock)
        for record in () if evaluates else self._records:
            record.trainers.add(self)

    def _steered(self) -> Iterator[tuple[Any, _DatasetRecord]]:
        """Yields the datasets that are steered neither by the caller nor by a training loader."""
        for dataset, record in zip(self._copies.datasets, self._records, strict=True):
            left_to_trainer = self._evaluates and record.trainers
            if _epoch_attribute(dataset) == record.our_epoch and not left_to_trainer:
                yield dataset, record

    def follow(self, seed: int, epoch: int) -> None:
        """Takes the loader's present epoch, and tells the datasets if it has changed.

        A dataset is also told if another loader has given it another seed or epoch since the last
        call.
        """
        changed, self._epoch = epoch != self._epoch, epoch
        for dataset, record in self._steered():
            if changed or (record.time > self._time and record.told != (seed, epoch)):
                _tell(dataset, self._copies.kernels, seed, epoch)
                record.our_epoch, record.told = _epoch_attribute(dataset), (seed, epoch)
                record.time = next(_clock)
        self._time = next(_clock)

    def for_workers(self) -> tuple[GivenEpochs, list[int | None]]:
        """Returns what workers must tell their copies, and the epochs that the caller has set.

        The first has None for a dataset that the caller steers. Workers get such a dataset's epoch
        only with a new copy, so they must be restarted when the second changes.
        """
        pairs = list(zip(map(_epoch_attribute, self._copies.datasets), self._records, strict=True))
        # A worker that starts from now on copies datasets that have already been told this.
        self._copies.told = tuple(r.told if shown == r.our_epoch else None for shown, r in pairs)
        return self._copies.told, [shown for shown, record in pairs if shown != record.our_epoch]

    @contextmanager
    def replaying(self, seed: int, epoch: int) -> Iterator[None]:
        """Puts the dataset into a replayed epoch for the block."""
        own = self._epoch
        self.follow(seed, epoch)
        try:
            yield
        finally:
            self.follow(seed, own)
