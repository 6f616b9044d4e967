"""The reducer beside DDP and a plain loop: time, bytes and memory."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from measure import RATIOS, costs, duration, figure, fresh, medians, size, table, watch_memory


def _mlp(layers: int = 10) -> nn.Module:
    """Many parameters, and little computing for each: the hardest case for a reducer."""
    return nn.Sequential(
        *(part for _ in range(layers) for part in (nn.Linear(1000, 1000), nn.GELU()))
    )


def _on_rank(rank: int, ranks: int, file: str, work: Callable[[], Any], results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", world_size=ranks, rank=rank)
    found: list[Any] = [None] * ranks
    dist.all_gather_object(found, work())
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


def on_ranks(ranks: int, work: Callable[[], Any]) -> Any:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _on_rank, (ranks, f"{folder}/store", work, results), ranks
        )
    return results.get()


def _step(batch_size: int, slots: int) -> Any:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(batch_size * slots, 1000)), batch_size)
    return next(iter(samestep.prepare(loader, device="cpu").steps(batch_size * slots)))


def _loss(model: nn.Module, batch: Any) -> Any:
    return model(batch[0]).square().mean()


def _accumulate(model: Any, step: Any) -> None:
    """A step as users of DDP, or of a plain model, write it."""
    model.zero_grad()
    for i, batch in enumerate(step.batches, 1):
        with nullcontext() if i == len(step.batches) else getattr(model, "no_sync", nullcontext)():
            (_loss(model, batch) / len(step.batches)).backward()


def _against_ddp(batch_size: int, slots: int, rounds: int) -> dict[str, float]:
    model, ddp, step = _mlp(), nn.parallel.DistributedDataParallel(_mlp()), _step(batch_size, slots)
    ours = partial(samestep.GradientReducer(model).backward, step, partial(_loss, model))
    return medians({"ours": ours, "ddp": partial(_accumulate, ddp, step)}, rounds)


def _timed_row(work: str, slots: int, times: dict[str, float]) -> Any:
    target = 1.1 if (slots // 2).bit_count() == 1 else None
    return costs(work, times["ours"], "DDP with `no_sync`", times["ddp"], target)


def _bytes_sent(all_slots: list[int]) -> list[float]:
    """In units of the gradients' own size."""
    model = nn.Linear(1000, 24, bias=False)
    reducer, sent = samestep.GradientReducer(model), []
    for slots in all_slots:
        reducer.backward(_step(1, slots), partial(_loss, model))
        sent.append(reducer.bytes_sent / model.weight.nbytes)
    return sent


def loopback() -> str:
    times = on_ranks(2, partial(_against_ddp, 32, 8, 20))[0]
    rows = []
    for ranks, all_slots in ((2, [8, 12]), (3, [12]), (4, [8, 12]), (8, [8, 64])):
        for slots, *sent in zip(
            all_slots, *on_ranks(ranks, partial(_bytes_sent, all_slots)), strict=True
        ):
            ring = 2 * (ranks - 1) / ranks
            rows.append((ranks, slots, *(size(4e7 * n) for n in (min(sent), max(sent), ring))))
    return "\n\n".join(
        [
            table(RATIOS, [_timed_row("10M parameters, W=2, S=8, batch 32", 8, times)]),
            table(("W", "S", "least a rank sends", "most a rank sends", "a ring all-reduce"), rows),
        ]
    )


_LINK_BATCH = 512


def _backward_and_exchange() -> dict[str, float]:
    """The time of one backward pass alone, and of an all-reduce of its gradients alone."""
    model, flat = _mlp(), torch.zeros(10_010_000)
    loss = _loss(model, _step(_LINK_BATCH, 2).batches[0])
    backward = partial(torch.autograd.grad, loss, list(model.parameters()), retain_graph=True)
    return medians({"backward": backward, "exchange": partial(dist.all_reduce, flat)}, 5)


def _on_a_slow_link() -> dict[str, Any]:
    """Limits the rate of this network namespace's loopback, so it must have one of its own."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Both ranks' 40 MB pass through the one queue, in the time of one backward pass.
    rate = round(2 * 8 * 40.04e6 / on_ranks(2, _backward_and_exchange)[0]["backward"])
    limit = f"tc qdisc add dev lo root tbf rate {rate}bit burst 512kb latency 200ms"
    subprocess.run(limit.split(), check=True)
    steps = {n: on_ranks(2, partial(_against_ddp, _LINK_BATCH, n, 10))[0] for n in (2, 4, 8, 6, 12)}
    return {"rate": rate, "alone": on_ranks(2, _backward_and_exchange)[0], "steps": steps}


def slow_link() -> str:
    inside = "import json, reducer; print(json.dumps(reducer._on_a_slow_link()))"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", inside]
    here = os.path.dirname(os.path.abspath(__file__))
    found = json.loads(subprocess.run(command, cwd=here, check=True, stdout=subprocess.PIPE).stdout)
    rows = [_timed_row(f"W=2, S={n}", int(n), times) for n, times in found["steps"].items()]
    return (
        f"At {figure(found['rate'] / 1e9)} Gbit/s for both directions together, an all-reduce "
        f"alone takes {duration(found['alone']['exchange'])}, and one backward pass "
        f"{duration(found['alone']['backward'])}.\n\n{table(RATIOS, rows)}"
    )


def _copies(slots: int, plain: bool) -> float:
    """The peak memory of three steps, in units of the gradients' own size."""
    torch.set_num_threads(1)
    # The first pass of a process loads libraries and starts threads, which is no cost of a step.
    _accumulate(_mlp(1), _step(1, 2 * slots))
    model, step = _mlp(100), _step(1, slots)
    reducer = samestep.GradientReducer(model)
    # Freed memory that the process still holds would hide as much of the step's.
    ctypes.CDLL(None).malloc_trim(0)
    peak = watch_memory()
    for _ in range(3):
        _accumulate(model, step) if plain else reducer.backward(step, partial(_loss, model))
    return peak() / sum(parameter.nbytes for parameter in model.parameters())


def _load(path: str, how: str) -> float:
    """The peak memory of a load into a model and an optimizer that have state, in bytes."""
    model = _mlp(100)
    optimizer = torch.optim.AdamW(model.parameters())
    _accumulate(model, _step(1, 1))
    optimizer.step()
    objects: dict[str, Any] = {"model": model, "optimizer": optimizer}
    if how == "samestep":
        samestep.save_checkpoint(path, **objects)
    else:
        torch.save({name: item.state_dict() for name, item in objects.items()}, path)
    peak = watch_memory()
    if how == "samestep":
        samestep.load_checkpoint(path, **objects)
    else:
        for name, state in torch.load(path).items():
            objects[name].load_state_dict(state)
    return peak()


def memory() -> str:
    rows = []
    for ranks, slots in ((1, 1), (1, 8), (1, 12), (1, 64), (2, 2), (2, 8), (2, 12), (3, 8), (4, 8)):
        ours = max(on_ranks(ranks, partial(_copies, slots, False)))
        plain = max(on_ranks(ranks, partial(_copies, slots, True)))
        share, rest = divmod(slots, ranks)
        target = ""
        if ranks == 1 or (rest == 0 and share.bit_count() == 1):
            # The fixed part is the exchange's buckets, one layer's gradient and the allocator's
            # slack.
            met = ours <= share.bit_length() + 64e6 / 400.4e6
            target = f"{share.bit_length()} and 64 MB" + ("" if met else ", **missed**")
        rows.append((ranks, slots, f"{ours:.2f}", f"{plain:.2f}", target))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (fresh(_load, f"{folder}/{how}", how) for how in ("samestep", "torch"))
    return (
        table(("W", "S", "samestep", "a plain loop, without any exchange", "target"), rows)
        + f"\n\nLoading 1,201 MB of weights and AdamW's state over a run's own takes "
        f"{size(ours)} more at the peak. `torch.load` and `load_state_dict` take {size(theirs)}."
    )
