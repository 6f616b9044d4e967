"""prepare()'s options for loaders, once they have been checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samestep._samplers.samplers import OrderName


class Options(NamedTuple):
    """The options of prepare() that a loader needs. `slice_fn` is `slice_fn_for_dispatch`."""

    seed: int | None
    order: OrderName
    use_seedable_sampler: bool
    split_batches: bool
    even_batches: bool
    dispatch_batches: bool
    slice_fn: Callable[..., Any] | None
    rng: str | None
    seed_steps: bool
    device: torch.device
    lanes: int | None
    check: bool
    on_error: str = "raise"
    max_skipped: float = 0.05
