"""Lets a GradScaler work on a rank that has had no micro-batch.

A scaler makes its tensors in its first `scale()`, and `step()` raises if there was none.
"""

from functools import cache, wraps
from typing import Any

import torch

#: The device of the last model that took a step without a micro-batch on this rank.
_devices: list[torch.device] = []


@cache
def _start_scalers_late() -> None:
    stock = torch.amp.GradScaler._check_scale_growth_tracker

    @wraps(stock)
    def check(scaler: Any, *args: Any) -> Any:
        if scaler._scale is None:
            scaler.scale(torch.ones((), device=_devices[0]))
        return stock(scaler, *args)

    torch.amp.GradScaler._check_scale_growth_tracker = check  # type: ignore[method-assign,assignment]


def note_idle_step(device: torch.device) -> None:
    _devices[:] = [device]
    _start_scalers_late()
