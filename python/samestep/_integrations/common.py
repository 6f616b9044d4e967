"""What the adapters for transformers and Lightning share."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from samestep._base.checks import signed
from samestep._base.warning import warn
from samestep._native import ops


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


def key_device_too(device: torch.device) -> None:
    """Gives a GPU's generator the key that `seed_steps` has just given the CPU's."""
    if device.type != "cpu":
        ops._key_generators(device, signed(torch.initial_seed()))
