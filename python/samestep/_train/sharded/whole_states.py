"""Lets a framework load the state of an unsharded run into a sharded model and its optimizers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep._base.dtensors import copy_own_part, is_distributed
from samestep._base.optimizers import with_saved_numbers


def _divided_like(own: Any, saved: Any) -> Any:
    whole = isinstance(saved, torch.Tensor) and not is_distributed(saved)
    if not (whole and is_distributed(own) and own.shape == saved.shape):
        return saved
    copy_own_part("load_state_dict", shard := torch.empty_like(own, dtype=saved.dtype), saved)
    return shard


def _for_module(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        if prefix + name in state:
            state[prefix + name] = _divided_like(own, state[prefix + name])


def _for_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    entries = dict(state["state"])
    for parameter, index in with_saved_numbers(optimizer, state):
        if index in entries:
            entries[index] = {k: _divided_like(parameter, v) for k, v in entries[index].items()}
    return {**state, "state": entries}


@contextmanager
def whole_tensors_taken(model: nn.Module, optimizers: Iterable[Optimizer] = ()) -> Iterator[None]:
    """Within the block, load_state_dict() takes this rank's shard of each whole tensor."""
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(_for_module))
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(_for_optimizer))
        yield
