"""Prepares the loaders of a framework."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._data.build import build_loader
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import Options, checked_options
from samestep._distributed.group import join

#: These options are about the training data, so an evaluation has their defaults.
_FOR_TRAINING = "order", "on_error", "lanes", "dispatch_batches"


def prepare_loader(
    loader: DataLoader[Any], options: Options, seed: int, device: torch.device, trains: bool
) -> PreparedLoader:
    """Collective. `seed` is the framework's, and one in the options comes first."""
    if isinstance(loader, PreparedLoader):
        return loader
    # Callbacks may draw between the steps of training, so those are seeded.
    own: dict[str, Any] = {**options, "device": device, "seed_steps": trains}
    own["seed"] = seed if options["seed"] is None else options["seed"]
    for name in () if trains else _FOR_TRAINING:
        del own[name]
    return build_loader(loader, checked_options("prepare", own), join("prepare", None, device))
