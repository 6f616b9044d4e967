"""Prints what determinism costs a convolutional net and a transformer: device_cost.py DEVICE."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import samestep
from measure import RATIOS, costs, table
from training import step_times


def _models(device: str) -> Iterator[tuple[str, nn.Module, Callable[[], torch.Tensor]]]:
    """Each model and its loss. On the CPU they are tiny, since that is only a rehearsal."""
    width, size = (128, 128) if device == "cuda" else (8, 16)
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for inputs in (3, *[width] * 7)
    ]
    head = (
        nn.AdaptiveAvgPool2d(size // 3),
        nn.Conv2d(width, 21, 1),
        nn.Upsample(size, mode="bicubic"),
    )
    net = nn.Sequential(*blocks, *head).to(device)
    images = torch.randn(16, 3, size, size, device=device)
    classes = torch.randint(21, (16, size, size), device=device)
    yield "a convolutional net", net, lambda: F.cross_entropy(net(images), classes)

    layer = nn.TransformerEncoderLayer(6 * width, 12, 24 * width, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6).to(device)
    tokens = torch.randn(8, 8 * size, 6 * width, device=device)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            encoded: torch.Tensor = encoder(tokens)
        return encoded.float().square().mean()

    yield "a transformer", encoder, loss


def main(device: str) -> None:
    # This is how a program that wants speed and not determinism runs.
    torch.backends.cudnn.benchmark = True
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        modes: dict[str, Any] = {
            "plain": nullcontext,
            "the guard with stand-ins": partial(samestep.deterministic, stand_ins="all"),
            "a step-level trace": partial(samestep.trace, folder),
        }
        for name, model, loss in _models(device):
            times = step_times(model, loss, modes, 5 if device == "cuda" else 1)
            plain = times.pop("plain")
            rows += [costs(f"{name}, {mode}", t, "neither", plain) for mode, t in times.items()]
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", torch.__version__)
    print(table(RATIOS, rows))


if __name__ == "__main__":
    main(sys.argv[1])
