"""What the reducer, the guard and traces add to a training step."""

import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from measure import RATIOS, costs, fresh, medians, seconds, size, table


def _mlp() -> nn.Module:
    """Ten million parameters, and little computing for each: the hardest case for a reducer."""
    return nn.Sequential(
        *(layer for _ in range(10) for layer in (nn.Linear(1000, 1000), nn.GELU()))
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


def _on_ranks(ranks: int, work: Callable[[], Any]) -> Any:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _on_rank, (ranks, f"{folder}/store", work, results), ranks
        )
    return results.get()


def _step(batch_size: int, slots: int) -> Any:
    loader = DataLoader(TensorDataset(torch.randn(batch_size * slots, 1000)), batch_size)
    return next(iter(samestep.prepare(loader, device="cpu").steps(batch_size * slots)))


def _against_ddp() -> dict[str, float]:
    model, ddp, step = _mlp(), nn.parallel.DistributedDataParallel(_mlp()), _step(32, 8)
    reducer = samestep.GradientReducer(model)

    def accumulate() -> None:
        ddp.zero_grad()
        for i, batch in enumerate(step.batches, 1):
            with nullcontext() if i == len(step.batches) else ddp.no_sync():
                (ddp(batch[0]).square().mean() / len(step.batches)).backward()

    ours = partial(reducer.backward, step, lambda batch: model(batch[0]).square().mean())
    return medians({"ours": ours, "ddp": accumulate}, 20)


def _bytes_sent(all_slots: list[int]) -> list[float]:
    """In units of the gradients' own size."""
    model = nn.Linear(1000, 24, bias=False)
    reducer, sent = samestep.GradientReducer(model), []
    for slots in all_slots:
        reducer.backward(_step(1, slots), lambda batch: model(batch[0]).sum())
        sent.append(reducer.bytes_sent / model.weight.nbytes)
    return sent


def reducer() -> str:
    times = _on_ranks(2, _against_ddp)[0]
    rows = []
    for ranks, all_slots in ((2, [8, 12]), (3, [12]), (4, [8, 12]), (8, [8, 64])):
        for slots, *sent in zip(
            all_slots, *_on_ranks(ranks, partial(_bytes_sent, all_slots)), strict=True
        ):
            ring = 2 * (ranks - 1) / ranks
            rows.append(
                (ranks, slots, size(4e7 * min(sent)), size(4e7 * max(sent)), size(4e7 * ring))
            )
    return "\n\n".join(
        [
            table(
                RATIOS,
                [
                    costs(
                        "10M parameters, W=2, S=8, batch 32",
                        times["ours"],
                        "DDP with `no_sync`",
                        times["ddp"],
                        1.1,
                    )
                ],
            ),
            table(("W", "S", "least a rank sends", "most a rank sends", "a ring all-reduce"), rows),
        ]
    )


@contextmanager
def _torchs_switch() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def _step_times(
    model: nn.Module,
    loss: Callable[[], torch.Tensor],
    modes: dict[str, Callable[[], AbstractContextManager[Any]]],
    rounds: int,
) -> dict[str, float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    times: dict[str, list[float]] = {name: [] for name in modes}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(modes), len(modes)):
            with modes[name]():
                times[name] += [seconds(step) for _ in range(4)][1:]
    return {name: statistics.median(values) for name, values in times.items()}


def _determinism(device: str) -> list[Any]:
    from transformers import GPT2Config, GPT2LMHeadModel

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).to(device)
    inputs = torch.randn(16, 64, 128, device=device)
    with tempfile.TemporaryDirectory() as folder:
        modes: dict[str, Any] = {
            "plain": nullcontext,
            "switch": _torchs_switch,
            "guard": samestep.deterministic,
        }
        traces = {level: partial(samestep.trace, folder, level) for level in ("step", "op")}
        times = _step_times(
            encoder, lambda: encoder(inputs).square().mean(), {**modes, **traces}, 25
        )
    gpt = GPT2LMHeadModel(GPT2Config(n_positions=128, n_embd=64, n_layer=2, n_head=2)).to(device)
    tokens = torch.randint(50257, (2, 128), device=device)
    del modes["switch"]
    gpt_times = _step_times(gpt, lambda: gpt(tokens, labels=tokens).loss, modes, 6)
    return [
        costs(
            f"the guard's bookkeeping, {device}",
            times["guard"],
            "torch's switch alone",
            times["switch"],
            1.02,
        ),
        costs(f"the guard in all, {device}", times["guard"], "no guard", times["plain"]),
        costs(f"a step-level trace, {device}", times["step"], "no trace", times["plain"], 1.05),
        costs(f"an op-level trace, {device}", times["op"], "no trace", times["plain"], 1.5),
        costs(
            f"the guard on the example GPT, {device}",
            gpt_times["guard"],
            "no guard",
            gpt_times["plain"],
        ),
    ]


def determinism() -> str:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return table(RATIOS, [row for device in devices for row in fresh(_determinism, device)])
