"""What accelerate asks of a loader, for `accumulate`, `gather_for_metrics` and `save_state`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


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
