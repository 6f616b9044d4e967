"""A sampler of the caller's own as an order: which of its epochs are held, and replaying others.

Such a sampler may have memory: a generator or a counter that moves on with each reading. So it is
read once for each epoch that is handed out, and any other reading is of a copy.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset

from samestep._base.objects.copies import safe_copy
from samestep._base.objects.snapshot import Snapshot
from samestep._data.indexed.sampler_epoch import SamplerCut, SamplerEpoch, claimed_size, tell_epoch
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._foreign.datasets import class_named

#: len() takes a sampler that has no length for endless once it has yielded so many indices.
_MOST_COUNTED = 2**24


def _datasets() -> tuple[type, ...]:
    """What a sampler may hold that is not its own."""
    return Dataset, class_named("Dataset")


class UserOrder:
    """The Order of a sampler. See SamplerEpoch for the arguments."""

    def __init__(self, sampler: Iterable[Any], cut: SamplerCut, kernels: FetchKernels) -> None:
        if isinstance(sampler, Iterator):
            raise TypeError(
                f"prepare: a sampler must serve many epochs; got a {type(sampler).__name__}, which "
                "runs once. Pass a list, or a class with __iter__."
            )
        self.batched = cut[0]
        self.name = "batch_sampler" if self.batched else "sampler"
        self._sampler = sampler
        self._cut, self._kernels = cut, kernels
        #: The two epochs used last, by seed and epoch. It takes two because, between epochs, the
        #: state belongs to the finished epoch and the next batch to the following one.
        self._held: dict[tuple[int, int], SamplerEpoch] = {}
        #: The size and digest of every epoch that has been read, to verify a second reading.
        self._seen: dict[tuple[int, int], tuple[int, str]] = {}
        #: An epoch that was read before its pass began, and the sampler as that reading left it.
        self._early: tuple[tuple[int, int], Snapshot] | None = None
        #: The epoch read last for a pass or a state, and the one read last for a replay.
        self._latest = (0, 0)
        self._replay: dict[tuple[int, int], SamplerEpoch] = {}
        #: Whether len(sampler) can stand for an epoch's size, judging by the epoch read last.
        self._len_is_true = False
        self._endless = False

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._sampler, epoch)

    def forget(self) -> None:
        """Drops all epochs that have been read."""
        self._held, self._seen, self._replay, self._early = {}, {}, {}, None

    def _read(self, sampler: Any, seed: int, epoch: int) -> SamplerEpoch:
        return SamplerEpoch(sampler, self._cut, self._kernels, seed, epoch)

    def epoch(self, seed: int, epoch: int, start: int | None = None) -> SamplerEpoch:
        which = seed, epoch
        reading = self._held.pop(which, None)
        if start is not None and self._early is not None and self._early[0] == which:
            # prepare() reads the first epoch. Weights that were assigned since then must count.
            if start == 0 and self._early[1].changed():
                reading = None
            self._early = None
        if reading is not None and start is not None and not reading.holds(start):
            reading = self._verified(which, self._read(self._sampler, *which), self._sampler)
        elif reading is None:
            reading, self._latest, self._replay = self._read(self._sampler, *which), which, {}
            self._seen[which] = reading.size, reading.digest
            self._early = (which, Snapshot(self._sampler, _datasets())) if start is None else None
            claimed = claimed_size(self._sampler)
            self._len_is_true = claimed is not None and reading.size in (claimed, -1)
        self._held[which] = reading
        if len(self._held) > 2:
            del self._held[next(iter(self._held))]
        if start is not None:
            reading.release(start)
        return reading

    def _verified(
        self, which: tuple[int, int], reading: SamplerEpoch, sampler: Any
    ) -> SamplerEpoch:
        """Returns a second reading of an epoch, or raises ValueError if the first was another."""
        expected = self._seen.get(which)
        if expected is None and which != (self._latest[0], self._latest[1] + 1):
            # Nothing is known of this epoch. It can be trusted only if the sampler has no memory.
            again = self._read(safe_copy(sampler, _datasets()), *which)
            expected = again.size, again.digest
        if expected not in (None, (reading.size, reading.digest)):
            raise ValueError(
                f"samestep: epoch {which[1]} cannot be read again: the "
                f"{type(self._sampler).__name__} gives other indices for it now, so it has memory "
                "or was changed. Make its order depend on set_epoch() and the global generators."
            )
        return reading

    def replayed(self, seed: int, epoch: int, position: int) -> SamplerEpoch:
        which = seed, epoch
        held = self._replay.get(which) or self._held.get(which)
        if held is not None and held.size >= 0:
            return held
        sampler = safe_copy(self._sampler, _datasets())
        reading = self._verified(which, self._read(sampler, *which), sampler)
        reading.release(position)
        # One that may be endless is not kept, since it lets go of what has been read.
        self._replay = {which: reading} if reading.size >= 0 else {}
        return reading

    def length(self, seed: int, epoch: int) -> int:
        # len(loader) avoids reading an epoch early, which would hold it in memory beside the last.
        held = self._held.get((seed, epoch))
        unread = held is None or held.size < 0
        if self._len_is_true and unread and (size := claimed_size(self._sampler)):
            return size
        size = self.epoch(seed, epoch).size
        if size < 0 and not self._endless:
            aside = self._read(safe_copy(self._sampler, _datasets()), seed, epoch)
            size = aside.count_to_end(_MOST_COUNTED) or -1
            self._endless = size < 0
        if size < 0:
            raise TypeError("len: this loader's sampler has no end in sight. Count steps instead.")
        return size
