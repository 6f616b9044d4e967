"""What the benchmarks of the reducer share: a model, real ranks, and a slow link between them."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from measure import duration, figure, medians

#: The size of a micro-batch on the slow link.
LINK_BATCH = 512


def mlp(layers: int = 10) -> nn.Module:
    """Many parameters, and little computing for each: the hardest case for a reducer."""
    return nn.Sequential(
        *(part for _ in range(layers) for part in (nn.Linear(1000, 1000), nn.GELU()))
    )


def _on_rank(rank: int, ranks: int, file: str, work: Callable[[], Any], results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", world_size=ranks, rank=rank)
    found: list[Any] = [None] * ranks
    # The ranks must make the same data.
    torch.manual_seed(0)
    dist.all_gather_object(found, work())
    if rank == 0:
        results.put(found)
    # A device mesh keeps its group alive, whose threads can then abort Python as it shuts down.
    dist.barrier()
    os._exit(0)


def on_ranks(ranks: int, work: Callable[[], Any]) -> Any:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _on_rank, (ranks, f"{folder}/store", work, results), ranks
        )
    return results.get()


def one_step(batch_size: int, slots: int, interleaved: bool = False) -> Any:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(batch_size * slots, 1000)), batch_size)
    steps = samestep.prepare(loader, device="cpu").steps(
        batch_size * slots, interleaved=interleaved
    )
    return next(iter(steps))


def loss_of(model: nn.Module, batch: Any) -> Any:
    return model(batch[0]).square().mean()


def _backward_and_exchange() -> dict[str, float]:
    """The time of one backward pass alone, and of an all-reduce of its gradients alone."""
    model, flat = mlp(), torch.zeros(10_010_000)
    loss = loss_of(model, one_step(LINK_BATCH, 2).batches[0])
    backward = partial(torch.autograd.grad, loss, list(model.parameters()), retain_graph=True)
    return medians({"backward": backward, "exchange": partial(dist.all_reduce, flat)}, 5)


def limit_the_link() -> str:
    """Limits the rate of this network namespace's loopback, and returns a sentence on it."""
    # Both ranks' 40 MB pass through the one queue, in the time of one backward pass.
    rate = round(2 * 8 * 40.04e6 / on_ranks(2, _backward_and_exchange)[0]["backward"])
    limit = f"tc qdisc add dev lo root tbf rate {rate}bit burst 512kb latency 200ms"
    subprocess.run(limit.split(), check=True)
    alone = on_ranks(2, _backward_and_exchange)[0]
    return (
        f"At {figure(rate / 1e9)} Gbit/s for both directions together, an all-reduce alone takes "
        f"{duration(alone['exchange'])}, and one backward pass {duration(alone['backward'])}."
    )


def in_a_namespace(work: Callable[[], str]) -> str:
    """Returns what a module's function returns in a network namespace of its own."""
    module = work.__module__
    inside = f"import json, {module}; print(json.dumps({module}.{work.__name__}()))"
    start = 'ip link set lo up && exec "$@"'
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", start, "sh", sys.executable]
    here = os.path.dirname(os.path.abspath(__file__))
    done = subprocess.run([*command, "-c", inside], cwd=here, check=True, stdout=subprocess.PIPE)
    return str(json.loads(done.stdout))
