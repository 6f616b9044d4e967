"""The ranks that work together, and the device of this one."""

import atexit
import itertools
import json
import os
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from samestep._native import ops

_groups_made = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    #: None where there is nobody to talk to: alone, or with explicit ranks.
    group: dist.ProcessGroup | None = None

    @property
    def name(self) -> str:
        return "" if self.group is None else self.group.group_name

    def agree(self, who: str, fields: dict[str, Any], remedy: str = "") -> list[dict[str, str]]:
        """Collective. Fields whose names start with "_" may differ; all ranks' are returned."""
        text = json.dumps({name: str(value) for name, value in fields.items()})
        return [json.loads(record) for record in ops._agree(self.name, who, text, remedy)]

    def gather(self, value: Any) -> list[Any]:
        """Collective. Every rank's value."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter(self, values: list[Any] | None) -> Any:
        """Collective. Rank r gets rank 0's `values[r]`."""
        if self.group is None:
            assert values is not None
            return values[0]
        own: list[Any] = [None]
        dist.scatter_object_list(own, values, dist.get_global_rank(self.group, 0), self.group)
        return own[0]


def choose_device(wanted: Any) -> torch.device:
    try:
        device = torch.device(
            wanted if wanted is not None else "cuda" if torch.cuda.is_available() else "cpu"
        )
    except (RuntimeError, TypeError):
        raise ValueError(
            f"prepare: there is no device {wanted!r}. Use 'cpu', 'cuda' or 'cuda:0'."
        ) from None
    if device.type != "cuda":
        return device
    gpus, launch = torch.cuda.device_count(), ops._launch()
    index: int | None = device.index
    needed = index + 1 if index is not None else max(launch[2] + 1, launch[3]) if launch else 1
    if needed > gpus:
        raise ValueError(
            f"prepare: each local rank needs a GPU of its own; got {device}, which needs {needed} "
            f"here, and {gpus} GPUs. Start fewer ranks, or pass device='cpu'."
        )
    if index is None:
        index = launch[2] if launch else torch.cuda.current_device()
    return torch.device("cuda", index)


def timeout_of(timeout: Any) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if timeout is None:
        return None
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
    store: dist.Store = dist.HashStore()
    if size > 1:
        host, port = ops._rendezvous()
        # torchrun's agent hosts the store, and keeps the keys of attempts that failed.
        hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        serves = rank == 0 and not hosted
        store = dist.PrefixStore(
            f"samestep/python/{attempt}/{next(_groups_made)}",
            dist.TCPStore(
                host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
            ),
        )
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
) -> Ranks:
    """The group's ranks, by default all. Under a launcher it starts torch's if there is none."""
    if group is None:
        if not dist.is_initialized() and (launch := ops._launch()):
            _start(
                launch[0],
                launch[1],
                device or choose_device(None),
                timeout or timedelta(minutes=10),
            )
        if not dist.is_initialized():
            return Ranks()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{who}: group must be a process group that holds this rank; got {group!r}. Pass this "
            "rank's own."
        )
    return Ranks(group.rank(), group.size(), group if group.size() > 1 else None)


def own_rank() -> tuple[int, int]:
    """This process's rank and the number of all, without starting anything."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size, *_ = ops._launch() or (0, 1)
    return rank, size
