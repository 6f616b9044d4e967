"""samestep's loader beside an Accelerator: [torchrun ...] with_accelerate.py FOLDER"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

accelerator = Accelerator(cpu=not torch.cuda.is_available())
samestep.set_seed(0)
inputs = torch.randn(101, 8)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True), torch.arange(101))
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

# Each library prepares its own part, so nothing is sharded twice.
model, optimizer = accelerator.prepare(model, optimizer)
loader = samestep.prepare(
    DataLoader(dataset, batch_size=8, shuffle=True), device=accelerator.device
)
accelerator.register_for_checkpointing(loader)

seen = []
for x, y, index in loader:
    optimizer.zero_grad()
    accelerator.backward(nn.functional.mse_loss(model(x), y))
    optimizer.step()
    seen += loader.gather_for_metrics(index).tolist()

accelerator.save_state(sys.argv[1])
accelerator.print(f"{len(seen)} samples, {len(set(seen))} distinct")
accelerator.end_training()
