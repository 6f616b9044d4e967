"""The ranks that work together, and the device of this one."""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samestep._native import ops


@dataclass(frozen=True)
class Group:
    """The ranks that work together. One process is a group of one."""

    rank: int = 0
    size: int = 1
    #: None if there is no communication: in a group of one, and in a group that prepare() simulates
    #: from num_processes and process_index.
    process_group: dist.ProcessGroup | None = None

    @property
    def name(self) -> str:
        """The name by which the ops find the process group; empty if there is none."""
        return "" if self.process_group is None else self.process_group.group_name

    @property
    def simulated(self) -> bool:
        """Whether there are other ranks, but no way to talk to them."""
        return self.size > 1 and self.process_group is None

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be copied, so a copy looks it up again.
        return _found_again, (self.rank, self.size, self.name)

    def agree(self, who: str, fields: Mapping[str, Any], remedy: str, own: str = "") -> list[str]:
        """Raises ValueError on all ranks unless their `fields` are equal. Collective.

        `remedy` ends the error message. `own` is a text that may differ between ranks, and the
        result holds that of every rank.
        """
        texts = {name: str(value) for name, value in fields.items()}
        return ops._agree(self.name, who, texts, remedy, own)

    @contextmanager
    def failing_together(self, who: str, same_type: bool = True) -> Iterator[None]:
        """Makes a failure of the block on this rank raise on the others too.

        They raise in their next `agree(who, ...)`, or in an op that makes that call, which must
        therefore follow the block. Without this they would wait for a rank that has left.

        This rank keeps its own exception. The others get its text, as a TypeError or ValueError if
        it was one and `same_type` is on, and else as a RuntimeError.
        """
        try:
            yield
        except Exception as error:
            kind, text = (type(error).__name__, str(error)) if same_type else ("", "")
            # A failure to reach the other ranks must not hide the error that is being reported.
            with suppress(Exception):
                message = (text or repr(error)).encode(errors="backslashreplace")
                ops._fail_together(self.name, who, kind, message)
            raise

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, by rank. Collective."""
        values = [value] * self.size
        if self.process_group is not None:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def swap(self, outgoing: list[bytes]) -> list[bytes]:
        """Sends rank r `outgoing[r]`, and returns what each rank has sent. Collective."""
        tensors = [torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)) for data in outgoing]
        return [tensor.numpy().tobytes() for tensor in ops._swap_bytes(self.name, tensors)]

    def scatter(self, values: list[Any] | None) -> Any:
        """Gives rank r rank 0's `values[r]`; the other ranks pass None. Collective."""
        own: list[Any] = values[:1] if values else [None]
        if self.process_group is not None:
            dist.scatter_object_list(own, values, group=self.process_group, group_src=0)
        return own[0]


def _found_again(rank: int, size: int, name: str) -> Group:
    """Returns the group of that name or, if this process is not that rank, a simulated one."""
    with suppress(RuntimeError):
        found = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
        if (found.rank(), found.size()) == (rank, size):
            return Group(rank, size, found)
    return Group(rank, size)


def choose_device(wanted: Any) -> torch.device:
    """Returns this rank's device, by the rule in csrc/distributed/launcher.h."""
    try:
        device = None if wanted is None else torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"prepare: there is no device {wanted!r}. Use 'cpu', 'cuda' or 'cuda:0'."
        ) from None
    return ops._choose_device("prepare", device)


def timeout_of(timeout: Any) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, Real) or not 0.001 <= float(seconds) <= 1e9:
        raise ValueError(
            f"prepare: timeout must be from 0.001 to 1e9 seconds; got {timeout!r}. Pass a number "
            "or a timedelta in that range."
        )
    return timedelta(seconds=float(seconds))


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _start(rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    """Starts torch's default process group, and has it destroyed when the process exits.

    It always has Gloo for CPU tensors, and on a GPU also NCCL.
    """
    store: dist.Store = dist.HashStore()
    if size > 1:
        host, port, serves, prefix = ops._choose_store()
        store = dist.TCPStore(
            host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
        )
        store = dist.PrefixStore(prefix, store)
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        ops._note_nccl_group()
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    atexit.register(_stop)


def join(
    who: str,
    group: Any = None,
    device: torch.device | None = None,
    timeout: timedelta | None = None,
) -> Group:
    """Returns the Group of a process group or a device mesh, or by default that of all ranks.

    If a launcher started this process and torch has no process group, it starts one, which is
    collective. `device` and `timeout` matter only then.
    """
    if group is None:
        if not dist.is_initialized() and (launch := ops._launch()):
            _start(*launch, device or choose_device(None), timeout or timedelta(minutes=10))
        if not dist.is_initialized():
            return Group()
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh) and group.get_coordinate() is not None:
        whole = group.mesh.flatten().tolist() == list(range(dist.get_world_size()))
        group = dist.group.WORLD if whole else group._flatten().get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{who}: group must be a process group or a mesh that holds this rank; got {group!r}. "
            "Pass this rank's own."
        )
    return Group(group.rank(), group.size(), group if group.size() > 1 else None)
