"""The guard, as a context manager."""

import json
from collections.abc import Iterable
from contextlib import ContextDecorator, ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from samestep._checks import choice, flag, integer
from samestep._custom_ops import custom_ops_observed
from samestep._native import classes, ops


@dataclass(frozen=True)
class Finding:
    op: str
    reason: str
    count: int
    advice: str


#: NCCL groups that a guard has outlived: they were made under it, or it has reported them.
_guarded_groups: set[int] = set()


def _nccl_group() -> int | None:
    return id(dist.group.WORLD) if dist.is_initialized() and "nccl" in dist.get_backend() else None


def _op_name(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverload):
        op = op.overloadpacket
    name = op._qualified_op_name if isinstance(op, torch._ops.OpOverloadPacket) else op
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"deterministic: allow must hold op names; got {op!r}. Pass 'aten::put_', say."
        )
    return name


class deterministic(ContextDecorator):
    """Turns on torch's, cuDNN's and cuBLAS's determinism, and restores the switches afterwards.

    In "error" mode a nondeterministic kernel raises; in "warn" mode it runs and is listed.
    `threads` pins the intra-op thread count, `allow` exempts ops by name, and `audit` also lists
    the ops that would be nondeterministic on CUDA. Enter it before CUDA and any group start.
    """

    def __init__(
        self,
        mode: Literal["error", "warn"] = "error",
        threads: int | None = None,
        allow: Iterable[Any] = (),
        audit: bool = False,
    ) -> None:
        choice("deterministic", "mode", mode, ("error", "warn"))
        alone = isinstance(allow, (str, torch._ops.OpOverloadPacket)) or not isinstance(
            allow, Iterable
        )
        self._options = (
            mode == "warn",
            None if threads is None else integer("deterministic", "threads", threads, 1, 4096),
            [_op_name(op) for op in ([allow] if alone else allow)],
            flag("deterministic", "audit", audit),
        )
        self._open: list[tuple[Any, ExitStack]] = []
        self._last_report: tuple[list[str], str] = ([], "The guard has not been entered.")

    def __enter__(self) -> "deterministic":
        # Slow to import, so not before it is needed.
        from torch._inductor import config

        if _nccl_group() not in (None, *_guarded_groups):
            ops._note_nccl_group()
        core, stack = classes._Guard(), ExitStack()
        core.start(*self._options)
        stack.callback(core.stop)
        stack.enter_context(config.patch(deterministic=True))
        if self._options[2]:  # `allow` may name one.
            stack.enter_context(custom_ops_observed())
        self._open.append((core, stack))
        return self

    def __exit__(self, *exception: object) -> None:
        core, stack = self._open.pop()
        self._last_report = core.report()
        if (group := _nccl_group()) is not None:
            _guarded_groups.add(group)
        stack.close()

    def _report(self) -> tuple[list[str], str]:
        return self._open[0][0].report() if self._open else self._last_report

    @property
    def findings(self) -> list[Finding]:
        """Each offending op once, from any thread. They stay after the guard has ended."""
        return [Finding(**json.loads(finding)) for finding in self._report()[0]]

    def __str__(self) -> str:
        return self._report()[1].rstrip("\n")
