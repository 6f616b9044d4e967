"""A CLIP-style loss over the whole global batch: [torchrun ...] contrastive.py CHECKPOINT EPOCHS"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, TensorDataset

import samestep

checkpoint, epochs = Path(sys.argv[1]), int(sys.argv[2])


def tower(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 16))


def encode(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return normalize(image_tower(batch[0])), normalize(text_tower(batch[1]))


def contrast(images: torch.Tensor, texts: torch.Tensor) -> dict[str, torch.Tensor]:
    """Gets the embeddings of the whole global batch, so each pair has 95 negatives."""
    logits = images @ texts.T * log_scale.exp()
    pairs = torch.arange(len(logits), device=logits.device)
    loss = (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2
    return {"loss": loss, "accuracy": (logits.argmax(1) == pairs).float().mean()}


samestep.set_seed(0)
with samestep.deterministic():
    # Two views of the same hidden features stand in for images and their captions.
    hidden = torch.randn(1920, 8)
    dataset = TensorDataset((hidden @ torch.randn(8, 32)).tanh(), hidden @ torch.randn(8, 12))
    loader = samestep.prepare(DataLoader(dataset, batch_size=16, shuffle=True))
    image_tower, text_tower = tower(32).to(loader.device), tower(12).to(loader.device)
    log_scale = nn.Parameter(torch.tensor(2.0, device=loader.device))
    parameters = [*image_tower.parameters(), *text_tower.parameters(), log_scale]
    optimizer = torch.optim.AdamW(parameters, lr=0.005)
    reducer = samestep.GradientReducer([image_tower, text_tower, log_scale])
    objects = {
        "image_tower": image_tower,
        "text_tower": text_tower,
        "log_scale": log_scale,
        "optimizer": optimizer,
        "loader": loader,
    }

    if checkpoint.exists():
        samestep.load_checkpoint(checkpoint, **objects)

    while loader.epoch < epochs:
        scores = None  # A run that resumes from an epoch's last step has no step left in it.
        for step in loader.steps(global_batch_size=96):
            scores = reducer.backward_joint(step, encode, contrast)
            samestep.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            samestep.save_checkpoint(checkpoint, **objects)
        if scores is not None:
            print(f"epoch {loader.epoch}: accuracy {scores['accuracy']:.0%}\n", end="")

digest = torch.ops.samestep.digest(nn.utils.parameters_to_vector(parameters))
print(f"digest {int(digest) % 2**64:016x}\n", end="")
