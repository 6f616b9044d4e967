"""Treats the code that torch.compile generates for the CPU as a native op.

That code is made for the CPU at hand and for a number of threads. So while the portable kernels
are in force it is made for one thread, and each run of it is noted.
"""

from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

from samestep._native import ops

#: Undoes what was set for the compilation that is under way. torch runs one at a time.
_undo = ExitStack()


@cache
def _note_runs() -> None:
    from torch._inductor.output_code import CompiledFxGraph

    stock = CompiledFxGraph.__call__

    @wraps(stock)
    def call(graph: Any, inputs: Any) -> Any:
        if set(graph.device_types) == {"cpu"}:
            ops._report_native_op("torch.compile")
        return stock(graph, inputs)

    CompiledFxGraph.__call__ = call  # type: ignore[method-assign,assignment]


def _begin(_: object) -> None:
    from torch._inductor import config

    _note_runs()
    if ops._threads_are_free() and config.cpp.threads < 1:
        _undo.enter_context(config.patch({"cpp.threads": 1}))


def _end(_: object) -> None:
    _undo.close()


def watch_compiler() -> None:
    """Call it whenever a guard begins, since torch.compiler.reset() forgets all callbacks."""
    from torch._dynamo.callback import callback_handler

    if _begin not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_begin)
        callback_handler.register_end_callback(_end)
