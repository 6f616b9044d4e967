"""Reports batches, optimizer steps and Python's generators to the C++ recorder."""

import atexit
import ctypes
import functools
import os
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep._checks import choice, path_of
from samestep._custom_ops import custom_ops_observed
from samestep._group import own_rank
from samestep._loader.loader import observers
from samestep._native import TraceHandle, library_path, ops
from samestep._nested import digest, digest_text

_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
#: The C strings that _locate() has returned. They are kept so that their addresses stay valid.
_sources: dict[tuple[str, int], Any] = {}


def _locate() -> int | None:
    """Returns the address of "file:line" for the innermost frame outside torch and samestep.

    C++ calls this to learn which line of the caller's program an op comes from.
    """
    frame: FrameType | None = sys._getframe().f_back
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    line = frame.f_code.co_filename, frame.f_lineno
    if line not in _sources:
        text = f"{line[0]}:{line[1]}".encode(errors="replace")
        _sources[line] = ctypes.create_string_buffer(text)
    return ctypes.addressof(_sources[line])


_locator = ctypes.CFUNCTYPE(ctypes.c_void_p)(_locate)


def _generators() -> dict[str, str]:
    """Returns digests of NumPy's global generator and `random`, which C++ cannot see."""
    numpy_state = np.random.get_state(legacy=False)
    # hash() is safe here: unlike that of a string, that of integers is equal in every process.
    python_state = f"{hash(random.getstate()[1]):x}"
    return {"numpy": digest_text(numpy_state), "random": python_state}


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    return [_local(p) for group in optimizer.param_groups for p in group["params"]]


def _local(tensor: Any) -> Any:
    """Returns this rank's part of a sharded tensor, and any other value as it is."""
    return getattr(tensor, "_local_tensor", tensor)


class _Hooks:
    """The patches and hooks through which traces see batches and optimizer steps.

    They are global to the process, so all open traces share them: the first installs them, and the
    last removes them.
    """

    def __init__(self) -> None:
        self.traces = 0
        self._installed = ExitStack()
        #: How many optimizer.step() calls are in progress. Wrappers and subclasses nest them, and
        #: only the outermost may count as a step of the trace.
        self._depth = 0

    def open(self, folder: bytes | None, level: str) -> TraceHandle:
        handle = ops._trace(folder, level == "op", *own_rank())
        self.traces += 1
        if self.traces == 1:
            self._install()
        return handle

    def close(self, handle: TraceHandle) -> None:
        self.traces -= 1
        if self.traces == 0:
            self._installed.close()
        handle.close()

    def batch(self, batch: Any, epoch: int | None = None, position: int = 0) -> None:
        """Records a batch. Only a prepared loader knows its epoch and position."""
        # A step() that raised never reached its post hook. Reset the depth, or every later step()
        # would count as nested in it.
        self._depth = 0
        ops._trace_batch(digest(batch), epoch, position)

    def _install(self) -> None:
        stock_next = _BaseDataLoaderIter.__next__

        def traced_next(iterator: Any) -> Any:
            batch = stock_next(iterator)
            # Skip the DataLoader inside a prepared loader. The prepared loader reports its batches
            # itself, through `observers`, so they would be recorded twice.
            if not hasattr(iterator._dataset, "_samestep_server"):
                self.batch(batch)
            return batch

        set_locator = ctypes.CDLL(library_path).samestep_set_locator
        set_locator(_locator)
        _BaseDataLoaderIter.__next__ = traced_next  # type: ignore[method-assign,assignment]
        observers.append(self.batch)
        self._installed.callback(observers.remove, self.batch)
        self._installed.callback(set_locator, None)
        self._installed.callback(setattr, _BaseDataLoaderIter, "__next__", stock_next)
        self._installed.enter_context(before_each_step(self._before_step))
        self._installed.enter_context(after_each_step(self._after_step))
        self._installed.enter_context(custom_ops_observed())
        self._depth = 0
        ops._trace_generators(_generators())

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Records the weights and gradients that go into an update.

        If step() was given a closure, the gradients exist only once that has been called. This then
        returns arguments with a closure that records them after its first call.
        """
        self._depth += 1
        if self._depth > 1:
            return None

        def begin() -> None:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            ops._begin_update(_weights(optimizer), [_local(p.grad) for p in parameters])

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            begin()
            return None
        begin_once = functools.cache(begin)

        def closure_then_begin() -> Any:
            loss = closure()
            begin_once()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_begin, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_begin}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0:
            ops._end_update(_weights(optimizer), _generators())


hooks = _Hooks()


class trace:
    """A context manager that writes this rank's trace, for `samestep diff` to compare.

    A trace holds digests, op names, shapes, source lines and settings, never sample contents. Each
    `optimizer.step()` ends one of its steps. It is written as the run goes, so it is readable after
    a kill.

    Args:
        folder: Where the trace goes. All ranks may use one folder, and a resumed run may add to it.
        level: "step" records batches, gradients, weights and the global generators. "op" adds each
            outermost op's inputs and outputs, and is slower.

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
        self._handles.append(hooks.open(self._folder, self._level))
        return self

    def __exit__(self, *exception: object) -> None:
        hooks.close(self._handles.pop())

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


def trace_this_process() -> None:
    """Starts the trace that `samestep check` asks for, and keeps it open until the process ends."""
    handles = [hooks.open(None, "step")]
    atexit.register(lambda: hooks.close(handles.pop()))
    start_group: Callable[..., None] = dist.init_process_group
    opened_as = [(os.getpid(), own_rank())]

    # A process of torch.multiprocessing.spawn learns its rank only when it starts its process
    # group. Open the trace again at that point, or every such process would be traced as rank 0.
    @functools.wraps(start_group)
    def start_group_and_follow(*args: Any, **kwargs: Any) -> None:
        start_group(*args, **kwargs)
        if opened_as[0] != (now := (os.getpid(), own_rank())):
            opened_as[0] = now
            hooks.close(handles.pop())
            handles.append(hooks.open(None, "step"))

    dist.init_process_group = dist.distributed_c10d.init_process_group = start_group_and_follow
