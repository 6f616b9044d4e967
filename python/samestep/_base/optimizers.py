"""Reads an optimizer's parameters, and finds the moment at which it updates them."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch


def optimized_by(optimizer: Any) -> list[torch.Tensor]:
    """Returns the parameters of all its groups, and none for an object that is no optimizer."""
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def with_saved_numbers(optimizer: Any, state: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    """Yields each parameter with the key under which a saved `state["state"]` has its entry."""
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        yield from zip(own["params"], saved["params"], strict=False)


def call_before_update(function: Callable[[], None], args: Any, kwargs: Any) -> Any:
    """For a hook before step(), which passes on its arguments and returns this function's result.

    `function` is called once, when the gradients are there. With a closure, as under Lightning or
    LBFGS, that is only after step() has called the closure.
    """
    if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
        return function()
    once = cache(function)

    def closure_then_call() -> Any:
        loss = closure()
        once()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_call, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_call}
