"""The trace that a program asks for itself."""

import os
from typing import Any, Literal

from samestep._base.checks import choice, path_of
from samestep._base.nested import digest
from samestep._determinism.trace.hooks import is_failure, trace_hooks
from samestep._native import TraceHandle, ops


class trace:
    """A context manager that writes this rank's trace, for `samestep diff` to compare.

    A trace holds digests, op names, shapes, source lines and settings, never sample contents. Each
    `optimizer.step()` ends one of its steps. It is written as the run goes, so it is readable after
    a kill. If an exception leaves the block, the trace has no end, as after a kill.

    Args:
        folder: Where the trace goes. All ranks may use one folder, and a resumed run may add to it.
        level: "step" records batches, gradients, weights, buffers and the global generators. "op"
            adds the inputs and outputs of each outermost op and compiled region, and is slower.

    Raises:
        ValueError: If `level` is unknown, or `folder` is empty or holds NUL.
        TypeError: If `folder` is not a path.

    Example:
        >>> model = torch.nn.Linear(3, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> with samestep.trace("trace-a"):
        ...     for batch in DataLoader(torch.ones(4, 3), batch_size=2):
        ...         optimizer.zero_grad()
        ...         model(batch).sum().backward()
        ...         optimizer.step()
    """

    def __init__(
        self, folder: str | os.PathLike[str], level: Literal["step", "op"] = "step"
    ) -> None:
        choice("trace", "level", level, ("step", "op"))
        self._folder, self._level = path_of("trace", folder), level
        self._handles: list[TraceHandle] = []

    def __enter__(self) -> "trace":
        self._handles.append(trace_hooks.open(self._folder, self._level))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        trace_hooks.close(self._handles.pop(), whole=not is_failure(error))

    def record(self, name: str, value: Any) -> None:
        """Adds the digest of a value to the current step, so that a difference in it is named.

        Args:
            name: What a comparison calls the value.
            value: A tensor, a number, or a container of those.

        Raises:
            TypeError: If `name` is not a str.
            RuntimeError: Outside the `with` block.

        Example:
            >>> with samestep.trace("trace-a") as trace:
            ...     trace.record("loss", torch.tensor(0.25))
        """
        if not isinstance(name, str):
            raise TypeError(f"record: name must be a str; got {name!r:.80}. Pass the name first.")
        if not self._handles:
            raise RuntimeError("record: the trace is not open. Call it inside the with block.")
        ops._trace_value(name.encode(errors="replace"), digest(value))
