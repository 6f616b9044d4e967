"""Checks that a saved state fits a Python object, in such a way that a misfit changes nothing."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from samestep._loader.loader import PreparedLoader
from samestep._native import ops


def _form(value: Any) -> str:
    """Describes a tensor's shape. Its dtype is left out, since torch converts that as it loads."""
    shaped = isinstance(value, torch.Tensor) and not is_lazy(value)
    return f"of shape {tuple(value.shape)}" if shaped else ""


def _part(state: Any, keys: Iterable[str]) -> Any:
    """Returns some entries of a module's state, with the versions that tell layers their format."""
    part: Any = OrderedDict((key, state[key]) for key in keys)
    part._metadata = getattr(state, "_metadata", None)
    return part


def _plan_module(name: str, module: nn.Module, state: Any, undo: ExitStack) -> Callable[[], Any]:
    """Checks a module's state, tries all but its parameters, and returns what loads the whole."""
    own = module.state_dict(keep_vars=True)
    small = {key: value for key, value in own.items() if not isinstance(value, nn.Parameter)}
    saved = state if isinstance(state, dict) else {}
    # Some modules resize their buffers as they load, so only parameters must have the saved shape.
    forms = [(key, "" if key in small else _form(value)) for key, value in own.items()]
    ops._check_module(name, [(str(key), _form(value)) for key, value in saved.items()], forms)
    # Parameters are too large to copy for an undo, but after that check they cannot fail to load.
    # Buffers and extra state still can, so load those here, where a failure can be undone.
    if not any(is_lazy(value) for value in small.values()):
        undo.callback(module.load_state_dict, copy.deepcopy(_part(own, small)), strict=False)
        module.load_state_dict(_part(state, small), strict=False)
    return lambda: module.load_state_dict(state)


def _check_optimizer(optimizer: Optimizer, state: Any) -> None:
    """Refuses the state of another kind of optimizer, or of one for another model.

    torch's load_state_dict() accepts both, and the run would fail only at its next step.
    """
    kind = type(optimizer)
    # A state does not name its optimizer, but these hyperparameters tell the common kinds apart.
    telling = optimizer.defaults.keys() & {"betas", "momentum", "alpha", "lr_decay", "rho"}
    # Compare shapes for torch's own optimizers only. Those of other libraries may use the same
    # names for tensors that do not have their parameter's shape.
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
    """Does the part of a load that can fail, and returns a function for the rest, or None.

    Whatever it changes, it registers the reverse with `undo`. The caller calls the function only
    once all objects are known to fit. Raises ValueError if `state` does not fit `item`.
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
