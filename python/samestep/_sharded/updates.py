"""Warns of an update that depends on how the parameters are sharded.

C++ watches the ops between a step and the end of its update; see csrc/reduce/shard_watch.h.
"""

import re
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.weak import WeakTensorKeyDictionary

from samestep._native import ops
from samestep._sharded.fsdp import shards_of_gathered
from samestep._sharded.tensors import is_distributed, local
from samestep._warning import Warner

#: Optimizers that are known to take norms of whole tensors. A fused one does so unseen.
_BY_NORMS = re.compile("lamb|lars|larc|adafactor|muon|novograd|shampoo", re.IGNORECASE)
#: The shards that a reducer trains. A weak reference to a parameter itself would break Module.to().
_trained = WeakTensorKeyDictionary()
#: The optimizers whose first update of such parameters has been looked at.
_seen: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
#: The optimizers that were searched for gathered parameters.
_looked_through: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _Watch(threading.local):
    #: What gives the warning of this thread's watch; None while there is no watch.
    warn: Warner | None = None
    #: The optimizer whose update is being watched.
    optimizer: Optimizer | None = None


_watch = _Watch()


def end_watch(gradients: Sequence[torch.Tensor] = ()) -> None:
    """Gives any warning. `gradients` are the shards that an update is about to use."""
    warn, _watch.warn, _watch.optimizer = _watch.warn, None, None
    if warn is not None and (text := ops._end_shard_watch(gradients)):
        warn(text, text)


def _before_update(optimizer: Optimizer) -> None:
    """Judges what was done to the gradients, and an optimizer that is new."""
    groups = [[p for p in g["params"] if local(p) in _trained] for g in optimizer.param_groups]
    if not any(groups) or _watch.optimizer is not None:
        return
    end_watch([local(p.grad) for own in groups for p in own if p.grad is not None])
    if optimizer in _seen:
        return
    _seen.add(optimizer)
    name, warn = type(optimizer).__name__, Warner()
    for group, own in zip(optimizer.param_groups, groups, strict=True):
        if group.get("fused") and any(parameter.is_cpu for parameter in own):
            warn(
                "fused",
                f"samestep: a fused {name} on the CPU rounds the end of each shard differently "
                "from the rest, so the weights depend on the number of ranks. Pass fused=False.",
            )
    if _BY_NORMS.search(name):
        warn(
            "norms",
            f"samestep: the optimizer {name} takes norms of sharded tensors. Their rounding, and "
            "so the weights, depend on the number of ranks. Use an optimizer that treats each "
            "element by itself, such as AdamW.",
        )
    else:
        tensors = (tensor for own in groups for p in own for tensor in (p, p.grad))
        ops._watch_update(name, [local(tensor) for tensor in tensors if tensor is not None])
        _watch.warn, _watch.optimizer = warn, optimizer


def _look_for_gathered(optimizer: Optimizer) -> None:
    _looked_through.add(optimizer)
    gathered = shards_of_gathered()
    if any(id(p) in gathered for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"samestep: this {type(optimizer).__name__} holds FSDP's gathered copy of a parameter, "
            "which gets no gradient, so it would never be trained. A forward pass has left that in "
            "the model. Make the optimizer before it, or run it under samestep.evaluating(model)."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and optimizer not in _looked_through:
        _look_for_gathered(optimizer)
    if torch.compiler.is_compiling() or not any(
        is_distributed(parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
    ):
        return None
    if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
        _before_update(optimizer)
        return None

    # With a closure, as under Lightning, the gradients are made and clipped inside step().
    def closure_then_look() -> Any:
        loss = closure()
        _before_update(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_look, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_look}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and _watch.optimizer is optimizer:
        end_watch()


@cache
def watch_optimizers() -> None:
    """Installs the hooks. A step() that is under way would miss them, so call it early."""
    before_each_step(_before_step)
    after_each_step(_after_step)


def watch_gradients(parameters: list[torch.Tensor], warn: Warner) -> None:
    """Watches what this thread does with the parameters' gradients, until their update."""
    for parameter in parameters:
        _trained[local(parameter)] = True
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            warn(
                "hooks",
                "samestep: a sharded parameter has a gradient hook, which is never called. Change "
                "its .grad after the step instead.",
            )
    ops._watch_gradient_shards([local(p.grad) for p in parameters if p.grad is not None])
    _watch.warn = warn
