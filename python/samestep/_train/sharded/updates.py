"""Keeps an optimizer's update from depending on how the parameters are sharded.

C++ watches the ops of its first update; see csrc/train/sharded/shard_watch.h.
"""

import threading
import weakref
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.weak import WeakTensorKeyDictionary

from samestep._base.dtensors import is_distributed, local
from samestep._base.optimizers import call_before_update, optimized_by
from samestep._foreign.fsdp import shards_of_gathered
from samestep._native import ops

#: The shards that a reducer trains, and whether it checks. A weak reference to a parameter itself
#: would break Module.to().
_trained = WeakTensorKeyDictionary()
#: The optimizers whose first update of such parameters has been looked at.
_seen: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
#: The optimizers that were searched for gathered parameters.
_looked_through: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _Watch(threading.local):
    #: The optimizer whose update is being watched.
    optimizer: Optimizer | None = None


_watch = _Watch()


def end_watch() -> str | None:
    """Returns the op by which the watched update has summed over a shard, if any."""
    watched, _watch.optimizer = _watch.optimizer, None
    return None if watched is None else ops._end_shard_watch()


def _before_update(optimizer: Optimizer) -> None:
    shards = []
    for group in optimizer.param_groups:
        own = [parameter for parameter in group["params"] if local(parameter) in _trained]
        # On the CPU, a fused kernel rounds the end of each shard differently from the rest.
        if group.get("fused") and any(parameter.is_cpu for parameter in own):
            group["fused"] = False
        shards += [parameter for parameter in own if _trained[local(parameter)]]
    if shards and optimizer not in _seen and _watch.optimizer is None:
        _seen.add(optimizer)
        ops._watch_update([local(t) for p in shards for t in (p, p.grad) if t is not None])
        _watch.optimizer = optimizer


def _look_for_gathered(optimizer: Optimizer) -> None:
    _looked_through.add(optimizer)
    gathered = shards_of_gathered()
    if any(id(p) in gathered for p in optimized_by(optimizer)):
        raise ValueError(
            f"samestep: this {type(optimizer).__name__} holds FSDP's gathered copy of a parameter, "
            "which gets no gradient, so it would never be trained. A forward pass has left that in "
            "the model. Make the optimizer before it, or run it under samestep.evaluating(model)."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and optimizer not in _looked_through:
        _look_for_gathered(optimizer)
    if torch.compiler.is_compiling() or not any(map(is_distributed, optimized_by(optimizer))):
        return None
    # A fused optimizer decides on its kernel after the closure, so it is not too late there.
    return call_before_update(partial(_before_update, optimizer), args, kwargs)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and _watch.optimizer is optimizer and (op := end_watch()):
        raise ValueError(
            f"samestep: this {type(optimizer).__name__} has summed over a rank's own shard, in "
            f"{op}, so the weights depend on the number of ranks. Have it work on the DTensor, or "
            "accept this with GradientReducer(model, check=False)."
        )


@cache
def watch_optimizers() -> None:
    """Installs the hooks. A step() that is under way would miss them, so call it early."""
    before_each_step(_before_step)
    after_each_step(_after_step)


def note_trained(parameters: list[torch.Tensor], checks: bool) -> None:
    """Tells that a step has given these sharded parameters their gradients."""
    for parameter in parameters:
        _trained[local(parameter)] = checks
