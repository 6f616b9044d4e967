"""Watches which functions a stream calls for its first rows, for signs that justify a probe."""

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


def asks_for_ranks(frame: FrameType) -> bool:
    """Tells whether the call asks torch or the environment for the number of ranks."""
    key = frame.f_locals.get("key") if frame.f_globals.get("__name__") == "os" else None
    return frame.f_code is dist.get_world_size.__code__ or (type(key) is str and key in _SIZES)


def makes_a_generator(frame: FrameType) -> bool:
    """Tells whether the call makes a `random.Random`, or gets entropy as NumPy's generators do."""
    return frame.f_code in (
        random.Random.__init__.__code__,
        random.SystemRandom.getrandbits.__code__,
    )


def watched(read: Callable[[], T], is_sign: Callable[[FrameType], bool]) -> tuple[T, bool]:
    """Returns what `read` gives, and whether one of the Python calls on the way was a sign."""
    seen, before = False, sys.getprofile()

    def watch(frame: FrameType, event: Any, argument: object) -> None:
        nonlocal seen
        seen = seen or (event == "call" and is_sign(frame))
        if before is not None:
            before(frame, event, argument)

    # A profiler that is written in C cannot be put back, so it is left alone.
    if before is not None and not callable(before):
        return read(), False
    sys.setprofile(watch)
    try:
        return read(), seen
    finally:
        sys.setprofile(before)
