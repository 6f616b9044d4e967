"""Saves and restores the global generators; see csrc/train/checkpoint/generator_states.h."""

import json
import random

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from samestep._base.generators import key_numpy_and_random
from samestep._distributed.group import Group, start_accelerator
from samestep._native import ops


def gather_generators(group: Group, device: torch.device) -> dict[str, torch.Tensor]:
    """Returns the states of all ranks' generators. `device` is this rank's. Collective."""
    start_accelerator(device)
    others = {
        "numpy": json.dumps(np.random.get_state(legacy=False), default=lambda a: a.tolist()),
        "random": json.dumps(random.getstate()),
    }
    return ops._gather_generators(group.name, device, others)


def restore_generators(group: Group, device: torch.device, saved: dict[str, torch.Tensor]) -> None:
    """Gives this rank its generators from what gather_generators() returned, on any ranks."""
    # A run whose loader leaves its batches on the CPU may still draw on a GPU.
    kind = torch.accelerator.current_accelerator()
    on_gpu = kind and f"torch.{kind.type}.0" in saved and torch.accelerator.is_available()
    start_accelerator(kind if kind and on_gpu else device)
    key, others = ops._restore_generators(group.name, device, saved)
    if key is not None:
        key_numpy_and_random(key)
    if "numpy" in others:
        state = json.loads(others["numpy"])
        if type(get_bit_generator()).__name__ != state["bit_generator"]:
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            set_bit_generator(kinds[state["bit_generator"]]())
        np.random.set_state(state)
    if "random" in others:
        version, words, normal = json.loads(others["random"])
        random.setstate((version, tuple(words), normal))
