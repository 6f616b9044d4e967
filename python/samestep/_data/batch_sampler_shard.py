"""BatchSamplerShard: one rank's batches of a batch sampler."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from samestep._base.checks import flag, integer, keeps
from samestep._data.order_samplers import is_native
from samestep._order.layout import Rules

_WHO = "BatchSamplerShard"


def is_plain(batch_sampler: Any) -> bool:
    """Tells whether a batch sampler only cuts its sampler's indices into batches of one size."""
    return keeps(batch_sampler, BatchSampler, "__iter__")


def unbatched(who: str, batches: Iterable[Any], batch_size: int) -> Iterator[Any]:
    """Yields the indices inside the batches, so that `split_batches` can cut them anew.

    All batches but the last must be full. Otherwise the new cuts would mix different batches.
    """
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
    """One rank's batches of a batch sampler, like accelerate's class of this name.

    It never communicates, and is for use without `prepare`, which shards by itself. For a plain
    BatchSampler with b samples a rank, rank r takes positions [p + r b, p + (r + 1) b) of the step
    at p. Here the padding is in brackets:

        positions   0 1 | 2 3 || 4 5 | 6 7 || 8 (0) | (1) (2)
        rank         0  |  1  ||  0  |  1  ||   0   |    1

    Any other batch sampler is dealt to the ranks in turn, in whole batches.

    Args:
        batch_sampler: Yields lists of indices, and must yield the same ones on every rank.
        num_processes: The number of ranks.
        process_index: This rank's number, from 0 to `num_processes` - 1.
        split_batches: Whether each batch is divided among the ranks. That needs a `batch_size` that
            `num_processes` divides.
        even_batches: Whether a short last step is padded from the epoch's start, so that all ranks
            get equally many batches. The batch sampler's `drop_last` drops it instead.

    Attributes:
        batch_sampler: The batch sampler, as given.
        num_processes: The number of ranks.
        process_index: This rank's number.
        split_batches: Whether each batch is divided among the ranks.
        even_batches: Whether a short last step is padded.
        batch_size: That of the batch sampler, or None if it has none.
        drop_last: That of the batch sampler, or False if it has none.

    Raises:
        ValueError: If a number is out of range, or `split_batches` cannot divide the batches.
        TypeError: If `batch_sampler` is not iterable, or another argument has the wrong type.

    Example:
        >>> batches = torch.utils.data.BatchSampler(range(9), batch_size=2, drop_last=False)
        >>> list(samestep.BatchSamplerShard(batches, num_processes=2, process_index=0))
        [[0, 1], [4, 5], [8, 0]]
        >>> list(samestep.BatchSamplerShard(batches, num_processes=2, process_index=1))
        [[2, 3], [6, 7], [1, 2]]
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
                f"{_WHO}: batch_sampler must yield batches; got {batch_sampler!r}. "
                "Pass a BatchSampler."
            )
        self.batch_sampler: Any = batch_sampler
        self.num_processes = ranks = integer(_WHO, "num_processes", num_processes, 1, 2**20)
        self.process_index = integer(_WHO, "process_index", process_index, 0, ranks - 1)
        self.split_batches = flag(_WHO, "split_batches", split_batches)
        self.even_batches = flag(_WHO, "even_batches", even_batches)
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = bool(getattr(batch_sampler, "drop_last", False))
        # Make a layout only to have contradictory options refused here, before the first pass.
        self._rules().shard_layout(_WHO)

    def _rules(self) -> Rules:
        split = self.split_batches and self.batch_size is not None
        whole = not (is_plain(self.batch_sampler) or split)
        size, flags = 1 if whole else self.batch_size, (self.even_batches, self.split_batches)
        return Rules(size, self.num_processes, self.process_index, self.drop_last, *flags, whole)

    def _items(self) -> Any:
        """Returns an iterable with one item for each position: an index, or a whole batch."""
        if is_plain(self.batch_sampler):
            return self.batch_sampler.sampler
        if self._rules().batched:
            return self.batch_sampler
        return unbatched(_WHO, self.batch_sampler, self.batch_size)

    @property
    def total_length(self) -> int:
        """The number of batches in the batch sampler, before sharding and padding."""
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Calls `set_epoch` of the batch sampler, or else of its sampler, if either has one.

        Args:
            epoch: The epoch of the next pass.

        Example:
            >>> sampler = samestep.SeedableRandomSampler(range(8), data_seed=0)
            >>> shard = samestep.BatchSamplerShard(torch.utils.data.BatchSampler(sampler, 2, False))
            >>> shard.set_epoch(3)
            >>> sampler.epoch
            3
        """
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def __len__(self) -> int:
        """Returns how many batches a whole epoch gives this rank."""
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
                # A short last step is padded from the epoch's first items. Repeat those enough to
                # fill a step, because the whole epoch may be shorter than one.
                pool = step + first * -(-layout.step_size // len(first)) if short else step
                chosen = pool[part.position : part.position + part.length]
                yield chosen[0] if rules.batched else chosen
            step = [] if short else list(islice(rest, layout.step_size))
