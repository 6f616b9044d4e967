"""dispatch_batches: rank 0 reads every step whole, and sends each rank its part."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from samestep._data.feed import Feed, Pass
from samestep._data.step import Batch, Delivery
from samestep._group import Ranks
from samestep._nested import map_tensors


def _share(run: Pass, whole: Delivery, rank: int, slice_fn: Callable[..., Any] | None) -> Delivery:
    if whole.batches is None:
        return whole
    parts = run.layout._replace(rank=rank).parts(whole.position, whole.end)
    if slice_fn is None:
        slots = {part.slot for part in parts}
        return whole._replace(batches=[batch for batch in whole.batches if batch.slot in slots])
    batches = []
    for part in parts:
        rows = slice(part.position - whole.position, part.position - whole.position + part.length)
        value = slice_fn(
            whole.batches[0].value, rows, process_index=rank, num_processes=run.layout.ranks
        )
        # A view would travel with all of its storage.
        batches.append(Batch(*part, map_tensors(lambda tensor: tensor.clone(), value)))
    return whole._replace(batches=batches)


def dispatched(
    feed: Feed, run: Pass, ranks: Ranks, slice_fn: Callable[..., Any] | None
) -> Generator[Delivery, None, None]:
    """With `slice_fn`, a step is collated as one batch, which that function then cuts."""
    layout = run.layout._replace(ranks=1, rank=0)
    if slice_fn is not None:
        layout = layout._replace(batch_size=layout.step_size, slots=1)
    with closing(feed.deliver(run._replace(layout=layout))) as deliveries:
        while True:
            ranks.agree(
                "dispatch_batches",
                {"epoch": run.epoch, "position": run.start},
                "Take the same batches on every rank.",
            )
            shares = None
            if ranks.rank == 0:
                try:
                    whole = next(deliveries)
                    shares = [_share(run, whole, rank, slice_fn) for rank in range(ranks.size)]
                except Exception as error:
                    ranks.scatter(
                        [f"samestep: rank 0 failed to read a batch: {error!r}"] * ranks.size
                    )
                    raise
            own = ranks.scatter(shares)
            if isinstance(own, str):
                raise RuntimeError(own)
            yield own
            if own.ended:
                return
            run = run._replace(start=own.end)
