"""Lets the guard and traces see ops that are written in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload


@contextmanager
def custom_ops_observed() -> Iterator[None]:
    """Sends ops that are written in Python through torch's dispatcher, within the block.

    Some versions of torch call such ops by a short cut that no observer sees, so the guard and
    traces would miss them. This closes the short cut for existing ops and for ops defined within
    the block, and opens it again for the former afterwards.
    """
    kind: Any = OpOverload
    if (can_take_it := getattr(kind, "_can_enable_pyobj_dispatch", None)) is None:
        yield
        return
    ops: list[Any] = [definition._opoverload for definition in list(OPDEFS.values())]
    closed = [op for op in ops if op._is_pyobj_dispatcher_enabled()]
    for op in closed:
        op._enable_pyobj_dispatch(False)
    kind._can_enable_pyobj_dispatch = lambda op: False
    try:
        yield
    finally:
        kind._can_enable_pyobj_dispatch = can_take_it
        for op in closed:
            op._enable_pyobj_dispatch(True)
