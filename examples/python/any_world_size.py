"""The same weights on any number of ranks: [torchrun ...] any_world_size.py CHECKPOINT EPOCHS"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

checkpoint, epochs = Path(sys.argv[1]), int(sys.argv[2])

samestep.set_seed(0)
with samestep.deterministic():
    inputs = torch.randn(1000, 8)
    dataset = TensorDataset(inputs, (inputs.sum(1) > 0).long())
    loader = samestep.prepare(DataLoader(dataset, batch_size=16, shuffle=True))
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    model.to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    reducer = samestep.GradientReducer(model)

    if checkpoint.exists():
        samestep.load_checkpoint(checkpoint, model=model, optimizer=optimizer, loader=loader)

    while loader.epoch < epochs:
        for step in loader.steps(global_batch_size=96):
            reducer.backward(
                step, lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
            )
            optimizer.step()
            samestep.save_checkpoint(checkpoint, model=model, optimizer=optimizer, loader=loader)

digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(model.parameters()))
print(f"digest {int(digest) % 2**64:016x}\n", end="")
