"""soak_trainer.py [--fsdp] FOLDER WORKERS EPOCHS: saves after each step, and counts uses."""

import os
import signal
import sys
from pathlib import Path

import torch

import samestep
from support import Noisy, digest_of, loss_of, make_model, rank, shuffled


def counted(batch):
    used[batch[0]] += 1
    return loss_of(model, batch)


sharded = sys.argv[1] == "--fsdp" and bool(sys.argv.pop(1))
checkpoint = Path(sys.argv[1]) / "checkpoint"
# The ballast makes a save slow enough to hit.
ballast = torch.nn.Embedding(2**10, 2**10)
with samestep.deterministic(threads=1):
    loader, model = shuffled(Noisy(59), 4, int(sys.argv[2]), timeout=120), make_model(rank())
    if sharded:
        from torch.distributed.fsdp import fully_shard

        from sharding import mesh_of, whole

        model = make_model(0)
        for part in (model[0], model[4], model, ballast):
            fully_shard(part, mesh=mesh_of())
    objects = {"model": model, "loader": loader, "optimizer": torch.optim.Adam(model.parameters())}
    reducer = samestep.GradientReducer(model)
    uses = torch.zeros(int(sys.argv[3]), 59)
    if checkpoint.exists():
        uses = samestep.load_checkpoint(checkpoint, **objects, ballast=ballast)["uses"]
    while loader.epoch < len(uses):
        for step in loader.steps(20, interleaved=sharded):
            if (rank(), step.epoch, step.position) == (1, 1, 20) and os.environ.get(
                "TORCHELASTIC_RESTART_COUNT"
            ) == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            used = torch.zeros(59)
            reducer.backward(step, counted)
            samestep.clip_grad_norm_(model.parameters(), 0.5)
            objects["optimizer"].step()
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(used)
            uses[step.epoch] += used
            print("saving\n", end="", flush=True)
            samestep.save_checkpoint(checkpoint, **objects, uses=uses, ballast=ballast)
if sharded:
    weights, model = whole(model.state_dict()), make_model()
    model.load_state_dict(weights)
print(f"result {int(uses.eq(1).all())} {digest_of(model)}\n", end="")
