"""What accelerate asks of a loader, for `accumulate`, `gather_for_metrics` and `save_state`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep._samplers.layout import Layout, Rules


@contextmanager
def active_in_accelerate(loader: Any) -> Iterator[None]:
    """Makes this the loader that an Accelerator consults, if the program has one."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if kind is None or not kind._shared_state:
        yield
        return
    state = kind()
    state._add_dataloader(loader)
    try:
        yield
    finally:
        # The program may have reset accelerate's state in the meantime.
        with suppress(AttributeError):
            state._remove_dataloader(loader)


def remainder(rules: Rules, layout: Layout, positions: int, samples: int) -> int:
    """Returns how many of all ranks' rows of a padded last step are real, 0 if all are, or else -1.

    `positions` are those that are left, and `samples` those of this rank's last batch. With lanes
    the padding may lie anywhere among the ranks, which one number cannot tell.
    """
    if rules.drop_last or rules.lanes:
        return -1
    return positions % layout.step_size * (samples if rules.batched else 1)
