"""BatchSamplerShard: one rank's batches of a batch sampler."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from samestep._checks import flag, integer, keeps
from samestep._samplers.layout import Rules
from samestep._samplers.samplers import is_native

_WHO = "BatchSamplerShard"


def is_plain(batch_sampler: Any) -> bool:
    """Whether it only cuts its sampler's indices into batches of one size."""
    return keeps(batch_sampler, BatchSampler, "__iter__")


def unbatched(who: str, batches: Iterable[Any], batch_size: int) -> Iterator[Any]:
    """The indices of batches that split_batches can divide: all but the last are full."""
    last = batch_size
    for batch in batches:
        if last != batch_size or len(batch) > batch_size:
            raise ValueError(
                f"{who}: split_batches needs batches of one size, {batch_size}; got one of "
                f"{last if last != batch_size else len(batch)}. Leave split_batches off, so that "
                "whole batches are dealt."
            )
        last = len(batch)
        yield from batch


class BatchSamplerShard(BatchSampler):
    """accelerate's class of this name, for a plain BatchSampler.

    With b samples a rank, rank r takes positions [p + r b, p + (r + 1) b) of the step at p:

        positions   0 1 | 2 3 || 4 5 | 6 7 || 8 (0) | (1) (2)
        rank         0  |  1  ||  0  |  1  ||   0   |    1

    Any other batch sampler is dealt in whole batches. `even_batches` pads from the start.
    """

    def __init__(
        self,
        batch_sampler: Iterable[Any],
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        if not isinstance(batch_sampler, Iterable):
            raise TypeError(
                f"{_WHO}: batch_sampler must yield batches; got {batch_sampler!r}. Pass a "
                "BatchSampler."
            )
        self.batch_sampler: Any = batch_sampler
        self.num_processes = ranks = integer(_WHO, "num_processes", num_processes, 1, 2**20)
        self.process_index = integer(_WHO, "process_index", process_index, 0, ranks - 1)
        self.split_batches = flag(_WHO, "split_batches", split_batches)
        self.even_batches = flag(_WHO, "even_batches", even_batches)
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = bool(getattr(batch_sampler, "drop_last", False))
        self._rules().shard_layout(_WHO)

    def _rules(self) -> Rules:
        split = self.split_batches and self.batch_size is not None
        whole = not (is_plain(self.batch_sampler) or split)
        size, flags = 1 if whole else self.batch_size, (self.even_batches, self.split_batches)
        return Rules(size, self.num_processes, self.process_index, self.drop_last, *flags, whole)

    def _items(self) -> Any:
        """What holds one item for each position."""
        if is_plain(self.batch_sampler):
            return self.batch_sampler.sampler
        if self._rules().batched:
            return self.batch_sampler
        return unbatched(_WHO, self.batch_sampler, self.batch_size)

    @property
    def total_length(self) -> int:
        """The batches of all ranks, before sharding."""
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def __len__(self) -> int:
        """What a whole epoch yields on this rank."""
        items = self._items()
        counted = isinstance(items, Iterator) and self.split_batches
        size = sum(1 for _ in items) if counted else len(items)
        return self._rules().shard_layout(_WHO).count_steps(size)[1]

    def __iter__(self) -> Iterator[list[int]]:
        rules, items = self._rules(), self._items()
        if is_native(items) and items._order.batched == rules.batched:
            yield from items._batches(rules, _WHO)
            return
        layout, rest = rules.shard_layout(_WHO), iter(items)
        whole = layout.parts(0)
        first = step = list(islice(rest, layout.step_size))
        while step:
            short = len(step) < layout.step_size
            for part in layout.parts(0, len(step)) if short else whole:
                # Only a short step reaches past its own items, into the epoch's first.
                pool = step + first * -(-layout.step_size // len(first)) if short else step
                chosen = pool[part.position : part.position + part.length]
                yield chosen[0] if rules.batched else chosen
            step = [] if short else list(islice(rest, layout.step_size))
