"""Keeps torch from rounding an optimizer's state as it loads it.

`Optimizer.load_state_dict` casts every tensor to its parameter's dtype. That destroys a float32
copy of bfloat16 weights, and turns counts into floats.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from samestep._base.optimizers import with_saved_numbers


def _as_saved(loaded: Any, saved: Any, cast_shape: torch.Size | None) -> Any:
    """Returns `loaded`, with the saved tensors where torch has cast them to another dtype.

    Tensors of `cast_shape` stay as torch made them.
    """
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        stays = loaded.dtype == saved.dtype or saved.shape == cast_shape
        return loaded if stays else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        # A fused optimizer needs its count of steps in float32, whatever it was saved in.
        for key in (loaded.keys() & saved.keys()) - {"step"}:
            loaded[key] = _as_saved(loaded[key], saved[key], cast_shape)
    elif type(loaded) in (list, tuple) and isinstance(saved, (list, tuple)):
        pairs = zip(loaded, saved, strict=False)
        whole = len(loaded) == len(saved)
        return type(loaded)(_as_saved(*pair, cast_shape) for pair in pairs) if whole else loaded
    return loaded


def innermost(optimizer: Any) -> Any:
    """Removes wrappers such as accelerate's, which pass a load on to their `optimizer`."""
    while isinstance(inner := getattr(optimizer, "__dict__", {}).get("optimizer"), Optimizer):
        optimizer = inner
    return optimizer


def casts_unreported() -> AbstractContextManager[Any]:
    """Newer releases of torch warn of their cast, unless a program has chosen it."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False)


@contextmanager
def saved_dtypes_kept(optimizers: Iterable[Any], converted: Mapping[int, bool]) -> Iterator[None]:
    """In the block, these optimizers load each tensor of their state with its saved dtype.

    The exception is a model that now has another dtype than it was saved in: the moments must then
    follow their parameters. `converted` tells that for each parameter, by its id. Where it is not
    known, they follow in torch's own optimizers, which make all moments in the parameter's dtype.
    """
    given: dict[int, Any] = {}

    def before(optimizer: Optimizer, state: dict[str, Any]) -> None:
        given[id(optimizer)] = state

    def after(optimizer: Optimizer) -> None:
        state = given.pop(id(optimizer))
        stock = type(optimizer).step.__module__.startswith("torch.")
        for parameter, index in with_saved_numbers(optimizer, state):
            if index in state["state"] and parameter in optimizer.state:
                shape = parameter.shape if converted.get(id(parameter), stock) else None
                entry = optimizer.state[parameter]
                optimizer.state[parameter] = _as_saved(entry, state["state"][index], shape)

    with casts_unreported(), ExitStack() as hooks:
        for optimizer in map(innermost, optimizers):
            if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(before))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(after, True))
        yield
