"""The guard, as a context manager."""

from collections.abc import Iterable
from contextlib import ContextDecorator, ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist
from torch._ops import OpOverload, OpOverloadPacket

from samestep._checks import choice, flag, optional
from samestep._custom_ops import custom_ops_observed
from samestep._native import FindingFields, GuardHandle, ops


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
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    name = op._qualified_op_name if isinstance(op, OpOverloadPacket) else op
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
        several = isinstance(allow, Iterable) and not isinstance(allow, (str, OpOverloadPacket))
        self._options = (
            mode == "warn",
            optional("deterministic", "threads", threads, 4096),
            [_op_name(op) for op in (allow if several else [allow])],
            flag("deterministic", "audit", audit),
        )
        self._open: list[tuple[GuardHandle, ExitStack]] = []
        self._last_report: tuple[list[FindingFields], str] = ([], "The guard has not been entered.")

    def __enter__(self) -> "deterministic":
        # Slow to import, so not before it is needed.
        from torch._inductor import config

        if _nccl_group() not in (None, *_guarded_groups):
            ops._note_nccl_group()
        handle, stack = ops._guard(*self._options), ExitStack()
        stack.callback(handle.stop)
        stack.enter_context(config.patch(deterministic=True))
        if self._options[2]:  # `allow` may name one.
            stack.enter_context(custom_ops_observed())
        self._open.append((handle, stack))
        return self

    def __exit__(self, *exception: object) -> None:
        handle, stack = self._open.pop()
        self._last_report = handle.report()
        if (group := _nccl_group()) is not None:
            _guarded_groups.add(group)
        stack.close()

    def _report(self) -> tuple[list[FindingFields], str]:
        return self._open[0][0].report() if self._open else self._last_report

    @property
    def findings(self) -> list[Finding]:
        """Each offending op once, from any thread. They stay after the guard has ended."""
        return [Finding(*fields) for fields in self._report()[0]]

    def __str__(self) -> str:
        return self._report()[1].rstrip("\n")
