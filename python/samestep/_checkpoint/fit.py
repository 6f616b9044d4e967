"""Checks that a saved state fits a Python object, in such a way that a misfit changes nothing."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from samestep._loader.loader import PreparedLoader
from samestep._native import ops


def _form(value: Any) -> str:
    """A tensor's shape. Its dtype is left out, because torch converts that as it loads."""
    shaped = isinstance(value, torch.Tensor) and not is_lazy(value)
    return f"of shape {tuple(value.shape)}" if shaped else ""


def _plan_module(name: str, module: nn.Module, state: Any, undo: ExitStack) -> Callable[[], Any]:
    own = module.state_dict(keep_vars=True)
    small = {key: value for key, value in own.items() if not isinstance(value, nn.Parameter)}
    saved = state if isinstance(state, dict) else {}
    # Some modules resize their buffers as they load, so only parameters must have the saved shape.
    forms = [(key, "" if key in small else _form(value)) for key, value in own.items()]
    ops._check_module(name, [(str(key), _form(value)) for key, value in saved.items()], forms)
    # Parameters are too large to copy for an undo, but after that check they cannot fail to load.
    if not any(is_lazy(value) for value in small.values()):
        undo.callback(module.load_state_dict, copy.deepcopy(small), strict=False)
        module.load_state_dict({key: state[key] for key in small}, strict=False)
    return lambda: module.load_state_dict(state)


def _check_optimizer(optimizer: Optimizer, state: Any) -> None:
    """torch would take another optimizer's state, or another model's, and fail at the next step."""
    kind = type(optimizer)
    telling = optimizer.defaults.keys() & {"betas", "momentum", "alpha", "lr_decay", "rho"}
    # The optimizers of other libraries may use these names for tensors of other shapes.
    stock = kind.__module__.startswith("torch.")
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        if missing := telling - saved.keys():
            raise ValueError(f"it is of another kind than {kind.__name__}, without {min(missing)}")
        for parameter, index in zip(own["params"], saved["params"], strict=False):
            for key in ("exp_avg", "momentum_buffer", "square_avg", "sum") if stock else ():
                value = state["state"].get(index, {}).get(key)
                if value is not None and value.shape != parameter.shape:
                    raise ValueError(f"its {key} {index} is {_form(value)}, not {_form(parameter)}")


def plan_load(name: str, item: Any, state: Any, undo: ExitStack) -> Callable[[], Any] | None:
    """Loads what `undo` can take back. The rest it checks, and returns the function that loads it.

    Raises ValueError if `state` does not fit `item`.
    """
    if isinstance(item, PreparedLoader):
        global_batch = state.get("global_batch", 0) if isinstance(state, dict) else 0
        return item._plan_load(state, global_batch)
    try:
        if isinstance(item, nn.Module):
            return _plan_module(name, item, state, undo)
        if isinstance(item, Optimizer):
            _check_optimizer(item, state)
        # An optimizer replaces its tensors as it loads, so its old state needs no copy.
        keep = copy.copy if isinstance(item, Optimizer) else copy.deepcopy
        undo.callback(item.load_state_dict, keep(item.state_dict()))
        item.load_state_dict(state)
    except Exception as error:
        if str(error).startswith("load_checkpoint"):
            raise
        raise ValueError(
            f"load_checkpoint: the saved {name} does not fit: {error}. Pass the objects that it "
            "was saved with, built the same way, under the same names."
        ) from error
    return None
