"""The same weights in an accelerate loop: [torchrun ...] with_accelerate.py FOLDER EPOCHS"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])

samestep.set_seed(0)
with samestep.deterministic():
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    inputs = torch.randn(101, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True), torch.arange(101))
    train, test = samestep.prepare(
        DataLoader(dataset, batch_size=4, shuffle=True),
        DataLoader(dataset, batch_size=8),
        device=accelerator.device,
    )
    # Evaluation mode keeps accelerate's mixed precision, and leaves out DDP, which the reducer
    # replaces.
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
    model = accelerator.prepare_model(model, evaluation_mode=True)
    optimizer, train = accelerator.prepare(torch.optim.Adam(model.parameters(), lr=0.01), train)
    reducer = samestep.GradientReducer(model)

    if folder.exists():
        accelerator.load_state(folder)

    while train.epoch < epochs:
        for step in train.steps(global_batch_size=24):
            reducer.backward(step, lambda batch: nn.functional.mse_loss(model(batch[0]), batch[1]))
            optimizer.step()
        accelerator.save_state(folder)

    seen = [i for *_, index in test for i in accelerator.gather_for_metrics(index).tolist()]

digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(model.parameters()))
accelerator.print(
    f"{len(seen)} samples, {len(set(seen))} distinct, digest {int(digest) % 2**64:016x}"
)
accelerator.end_training()
