"""prepare()'s options for loaders, once they have been checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Options:
    seed: int | None
    order: str
    use_seedable_sampler: bool
    split_batches: bool
    even_batches: bool
    dispatch_batches: bool
    slice_fn: Callable[..., Any] | None
    rng: str | None
    seed_steps: bool
    device: torch.device
    lanes: int | None
