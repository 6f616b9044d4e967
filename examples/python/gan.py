"""A GAN with the same weights on any number of ranks: [torchrun ...] gan.py CHECKPOINT EPOCHS"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import samestep

checkpoint, epochs = Path(sys.argv[1]), int(sys.argv[2])


def fake(real: torch.Tensor) -> torch.Tensor:
    # The noise is drawn inside the loss functions, where each micro-batch has a key of its own.
    return generator(torch.randn(len(real), 8, device=real.device))  # type: ignore[no-any-return]


def critic_loss(real: torch.Tensor) -> dict[str, torch.Tensor]:
    on_real, on_fake = critic(real), critic(fake(real).detach())
    loss = softplus(-on_real).mean() + softplus(on_fake).mean()
    return {"loss": loss, "fooled": (on_fake > 0).float().mean()}


def generator_loss(real: torch.Tensor) -> torch.Tensor:
    return softplus(-critic(fake(real))).mean()


samestep.set_seed(0)
with samestep.deterministic():
    angles = torch.rand(1920) * 2 * torch.pi
    ring = torch.stack([angles.cos(), angles.sin()], 1) * 2
    loader = samestep.prepare(DataLoader(ring, batch_size=16, shuffle=True))  # type: ignore[arg-type]
    generator = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
    hidden = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))
    critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), hidden, nn.ReLU(), nn.Linear(64, 1))
    generator.to(loader.device)
    critic.to(loader.device)
    generator_adam = torch.optim.Adam(generator.parameters(), lr=0.002, betas=(0.5, 0.9))
    critic_adam = torch.optim.Adam(critic.parameters(), lr=0.002, betas=(0.5, 0.9))
    generator_reducer = samestep.GradientReducer(generator)
    critic_reducer = samestep.GradientReducer(critic)
    objects = {
        "generator": generator,
        "critic": critic,
        "generator_adam": generator_adam,
        "critic_adam": critic_adam,
        "loader": loader,
    }

    if checkpoint.exists():
        samestep.load_checkpoint(checkpoint, **objects)

    while loader.epoch < epochs:
        scores = None  # A run that resumes from an epoch's last step has no step left in it.
        for step in loader.steps(global_batch_size=96):
            scores = critic_reducer.backward(step, critic_loss)
            critic_adam.step()
            # Without another draw, the generator would see the noise that the critic has just seen.
            generator_reducer.backward(step, generator_loss, draw=1)
            generator_adam.step()
            samestep.save_checkpoint(checkpoint, **objects)
        if scores is not None:
            print(f"epoch {loader.epoch}: the critic is fooled by {scores['fooled']:.0%}\n", end="")

tensors = [*generator.state_dict().values(), *critic.state_dict().values()]
digest = torch.ops.samestep.digest(torch.cat([tensor.flatten().double() for tensor in tensors]))
print(f"digest {int(digest) % 2**64:016x}\n", end="")
