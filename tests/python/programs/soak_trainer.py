"""soak_trainer.py FOLDER WORKERS EPOCHS: saves after every step, and counts each sample's uses."""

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


checkpoint = Path(sys.argv[1]) / "checkpoint"
with samestep.deterministic(threads=1):
    loader, model = shuffled(Noisy(59), 4, int(sys.argv[2]), timeout=120), make_model(rank())
    objects = {"model": model, "loader": loader, "optimizer": torch.optim.Adam(model.parameters())}
    reducer = samestep.GradientReducer(model)
    uses = torch.zeros(int(sys.argv[3]), 59)
    if checkpoint.exists():
        uses = samestep.load_checkpoint(checkpoint, **objects)["uses"]
    while loader.epoch < len(uses):
        for step in loader.steps(20):
            if (rank(), step.epoch, step.position) == (1, 1, 20) and os.environ.get(
                "TORCHELASTIC_RESTART_COUNT"
            ) == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            used = torch.zeros(59)
            reducer.backward(step, counted)
            objects["optimizer"].step()
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(used)
            uses[step.epoch] += used
            print("saving\n", end="", flush=True)
            # The ballast makes a save slow enough to hit.
            samestep.save_checkpoint(checkpoint, **objects, uses=uses, ballast=torch.zeros(2**20))
print(f"result {int(uses.eq(1).all())} {digest_of(model)}\n", end="")
