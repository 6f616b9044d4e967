"""The same weights on any number of ranks: [torchrun ...] with_lightning.py FOLDER STEPS"""

import os
import sys
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


checkpoint = Path(sys.argv[1]) / "last.ckpt"
samestep.set_seed(0)
model, inputs = Regression(), torch.randn(200, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=5, shuffle=True)
trainer = lightning.Trainer(
    max_steps=int(sys.argv[2]),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    strategy=samestep.LightningStrategy(global_batch_size=30),
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(
            checkpoint.parent, "last", every_n_train_steps=1, enable_version_counter=False
        )
    ],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None)

digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(model.parameters()))
print(f"digest {int(digest) % 2**64:016x}\n", end="")
