"""A trainer that has never heard of samestep: planted.py FAULT MODEL [FOLDER]

A fault that needs to tell runs apart counts them in the file that RUNS names.
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

fault, kind = sys.argv[1:3]
rank, distributed = int(os.environ.get("RANK", 0)), "RANK" in os.environ
with open(f"{os.environ['RUNS']}-{rank}", "a") as runs:
    second = runs.tell() % 2 == 1
    runs.write(".")

torch.set_num_threads(2 if fault == "threads" and second else 1)
torch.manual_seed(os.getpid() if fault == "init" else 0)
random.seed(0)
np.random.seed(os.getpid() if fault == "numpy" else 0)


@torch.library.custom_op("planted::racy", mutates_args=())
def racy(x: torch.Tensor, phase: str) -> torch.Tensor:
    out = x.clone()
    if second and (fault == phase or (fault, phase, step, rank) == ("bit", "op", 3, 1)):
        out.view(-1).view(torch.int32)[0] ^= 1 << 12
    return out


def racy_backward(context, gradient):
    return racy(gradient, "backward"), None


racy.register_autograd(racy_backward)


@torch.library.custom_op("planted::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + (fault == "jitter" and second)


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        names = [f"sample-{i}" for i in range(32)]
        self.names = list(set(names)) if fault == "set" else names
        self.private = np.random.default_rng(None if fault == "private" else 0)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        number = int(self.names[index][7:])
        jitter = self.private.random() + (os.getpid() if fault == "epoch" and epoch == 1 else 0)
        return torch.randn(4, 8) + number + jitter, number % 2


def noisy_average(state, bucket):
    def average(done):
        done.value()[0].numpy()[0] += second
        return done.value()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average)


body = {
    "cnn": [nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.2)],
    "transformer": [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)],
}[kind]
model = nn.Sequential(*body, nn.Flatten(), nn.Linear(32, 56), nn.Linear(56, 444))
if distributed:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    if fault == "reduction":
        model.register_comm_hook(None, noisy_average)
optimizer = torch.optim.AdamW(model.parameters(), foreach=kind == "transformer")
saved = Path(sys.argv[3]) / "model.pt" if fault == "resumes" else None
if saved and saved.exists():
    model.load_state_dict(torch.load(saved))

step = 0
for epoch in range(2):  # noqa: B007
    for x, y in torch.utils.data.DataLoader(
        Samples(), 8, shuffle=True, num_workers=int(fault == "none")
    ):
        if fault == "numpy":
            x = x * float(np.random.rand())
        loss = nn.functional.cross_entropy(racy(model(jitter(x)), "op"), y)  # The planted line.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
if saved:
    torch.save(model.state_dict(), saved)
if distributed:
    dist.destroy_process_group()
