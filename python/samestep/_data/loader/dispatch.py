"""dispatch_batches: rank 0 reads every step whole, and sends each rank its part."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch

from samestep._base.nested import map_tensors
from samestep._data.loader.feed import IN_STEP, Feed, Leg
from samestep._data.loader.step import Batch, Delivery
from samestep._distributed.group import Group


def _share(leg: Leg, whole: Delivery, rank: int, slice_fn: Callable[..., Any] | None) -> Delivery:
    """Returns one rank's part of a step that rank 0 has read whole."""
    if whole.batches is None:
        return whole
    parts = leg.layout._replace(rank=rank).parts(whole.position, whole.end)
    if slice_fn is None:
        slots = {part.slot for part in parts}
        return whole._replace(batches=[batch for batch in whole.batches if batch.slot in slots])
    batches, collated = [], whole.batches[0].value
    for part in parts:
        rows = slice(part.position - whole.position, part.position - whole.position + part.length)
        value = slice_fn(collated, rows, process_index=rank, num_processes=leg.layout.ranks)
        # Clone the slices, because pickling a view would send the storage of the whole step.
        batches.append(Batch(*part, map_tensors(torch.clone, value), whole.batches[0].gaps))
    return whole._replace(batches=batches)


def dispatched(
    feed: Feed, leg: Leg, group: Group, slice_fn: Callable[..., Any] | None
) -> Generator[Delivery, None, None]:
    """Yields this rank's deliveries of a leg, which rank 0 alone reads. Each is collective.

    With `slice_fn`, a step is collated as one batch, which that function then cuts.
    """
    layout = leg.layout._replace(ranks=1, rank=0)
    if slice_fn is not None:
        layout = layout._replace(batch_size=layout.step_size, slots=1)
    with closing(feed.deliver(leg._replace(layout=layout))) as deliveries:
        while True:
            shares = None
            with group.failing_together("dispatch_batches", same_type=False):
                if group.rank == 0:
                    whole = next(deliveries)
                    shares = [_share(leg, whole, rank, slice_fn) for rank in range(group.size)]
            # A rank whose cursor differs would get batches for the wrong positions. This is also
            # where the other ranks raise if rank 0 has failed to read.
            cursor = {"epoch": leg.epoch, "position": leg.start}
            group.agree("dispatch_batches", cursor, IN_STEP)
            own = group.scatter(shares)
            yield own
            if own.ended:
                return
            leg = leg._replace(start=own.end)
