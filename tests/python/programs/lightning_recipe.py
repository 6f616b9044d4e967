"""A prepared loader under Lightning's own strategy: lightning_recipe.py FOLDER STEPS"""

import os
import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
        self.inputs = torch.randn(200, 8)

    def train_dataloader(self) -> Any:
        # Here the process group exists. Lightning saves and restores the loader's state itself.
        dataset = TensorDataset(self.inputs, self.inputs.sum(1, keepdim=True))
        loader = DataLoader(dataset, batch_size=10, shuffle=True)
        return samestep.prepare(loader, seed=0, seed_steps=True, device=self.device)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


checkpoint = Path(sys.argv[1]) / "last.ckpt"
samestep.set_seed(0)
model = Regression()
trainer = lightning.Trainer(
    max_steps=int(sys.argv[2]),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    use_distributed_sampler=False,  # samestep shards.
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(
            checkpoint.parent, "last", every_n_train_steps=1, enable_version_counter=False
        )
    ],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, ckpt_path=checkpoint if checkpoint.exists() else None)

digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(model.parameters()))
print(f"digest {int(digest) % 2**64:016x}\n", end="")
