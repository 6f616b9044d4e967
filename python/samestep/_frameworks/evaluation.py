"""Evaluation in which each sample counts once, in the same batches on any number of ranks."""

from collections.abc import Iterator
from typing import Any

from samestep._loader.loader import PreparedLoader
from samestep._loader.metrics import gather_for_metrics


class Rounds:
    """Deals whole batches, one to each rank in each round. No batch is ever partly padding.

    Frameworks need every rank in every round. So in a short last round, a rank without a batch gets
    the first one again, which must then be left out of all results.

    Attributes:
        samples: The samples of the batch that was handed out last; 0 if that is such a filler.
        total: The samples that this rank has had in this pass.
    """

    def __init__(self, loader: PreparedLoader) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self._steps = self.loader.steps(micro_batches=self.loader._group.size)
        self.samples = self.total = 0

    def __len__(self) -> int:
        return len(self._steps)

    def rounds(self) -> Iterator[tuple[Any, int]]:
        """Yields each batch with its `samples`, for a caller who takes batches ahead."""
        self.loader.set_epoch(0)
        for step in self._steps:
            # A filler is fetched anew, because a framework may have changed the batch that it had.
            batch = step.batches[0] if step.batches else self.loader.batch_at(0, 0)
            yield batch, sum(part.samples for part in step._parts)

    def __iter__(self) -> Iterator[Any]:
        self.total = 0
        for batch, self.samples in self.rounds():  # noqa: B020
            self.total += self.samples
            yield batch

    def rows_to_keep(self, group: str, rows: list[int], form: str) -> list[int]:
        """Tells gather_for_metrics() how many rows of each of its values count. A scalar has -1."""
        # A framework repeats a batch's loss `batch_size` times, even for a short batch.
        return [
            0 if self.samples == 0 else self.samples if count == self.batch_size else abs(count)
            for count in rows
        ]

    def gather(self, value: Any, use_gather_object: bool = False) -> Any:
        """Joins all ranks' results for this round, without those of fillers. Collective."""
        return gather_for_metrics(self.loader._group, self, value, use_gather_object)
