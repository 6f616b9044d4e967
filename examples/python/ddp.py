"""A plain DDP loop that resumes by itself: torchrun --nproc-per-node 2 ddp.py CHECKPOINT EPOCHS"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

checkpoint, epochs = Path(sys.argv[1]), int(sys.argv[2])

samestep.set_seed(0)
inputs = torch.randn(1000, 8)
dataset = TensorDataset(inputs, (inputs.sum(1) > 0).long())
model, loader, evaluation = samestep.prepare(
    nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)),
    DataLoader(dataset, batch_size=32, shuffle=True),
    DataLoader(dataset, batch_size=64),
    seed_steps=True,  # Dropout then differs between ranks.
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

if checkpoint.exists():
    samestep.load_checkpoint(checkpoint, model=model, optimizer=optimizer, loader=loader)

while loader.epoch < epochs:
    for step, (x, y) in enumerate(loader, 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step % 5 == 0:
            samestep.save_checkpoint(checkpoint, model=model, optimizer=optimizer, loader=loader)

model.eval()
with torch.no_grad():
    correct = torch.cat(
        [evaluation.gather_for_metrics(model(x).argmax(1) == y) for x, y in evaluation]
    )
digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(model.parameters()))
print(
    f"{int(correct.sum())} of {len(correct)} correct, digest {int(digest) % 2**64:016x}\n", end=""
)
