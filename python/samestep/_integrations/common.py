"""What the adapters for transformers and Lightning share."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._base.warning import warn
from samestep._data.build import build_loader
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import Options, checked_options
from samestep._determinism.guard.guard import training_guard
from samestep._distributed.group import join
from samestep._native import ops

#: These options are about the training data, so an evaluation has their defaults.
_FOR_TRAINING = "order", "on_error", "lanes", "dispatch_batches"


def check_framework(
    who: str, package: str, tested: str, hooks: Mapping[Any, Sequence[str]]
) -> None:
    """Refuses a framework that lacks a hook, and warns of a major version that was never tested.

    `hooks` has the names of the methods and attributes that the adapter needs of each object.
    """
    version = import_module(package).__version__
    for owner, names in hooks.items():
        for name in (name for name in names if not hasattr(owner, name)):
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(
                f"{who}: {package} {version} has no {kind.__name__}.{name}, which samestep needs. "
                f"Install {package} {tested}, or upgrade samestep."
            )
    if version.split(".")[0] != tested.split(".")[0]:
        warn(
            f"samestep: it was tested with {package} {tested}, and this is {version}, whose loop "
            "may differ. Compare a short run on one and on two ranks, or install that version."
        )


def refuse(who: str, present: object, name: str, remedy: str) -> None:
    """Raises ValueError if the thing called `name` is present."""
    if present:
        raise ValueError(
            f"{who}: {name} cannot give the same weights on any number of ranks. {remedy}"
        )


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
    # The framework trains under a guard: the caller's, or else one with the portable kernels.
    with training_guard():
        portable = ops._kernels_are_portable()
    group = join("prepare", None, device)
    return build_loader(loader, checked_options("prepare", own), group, portable)
