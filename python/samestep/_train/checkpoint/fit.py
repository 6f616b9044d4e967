"""Checks that a saved state fits a Python object, in such a way that a misfit changes nothing."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from samestep._base.dtensors import copy_own_part, is_distributed
from samestep._base.optimizers import optimized_by, with_saved_numbers
from samestep._data.loader.loader import PreparedLoader
from samestep._native import ops
from samestep._train.checkpoint.encoding import Stored
from samestep._train.checkpoint.optimizer_dtypes import casts_unreported, saved_dtypes_kept


def _shape(value: Any) -> list[int] | None:
    """Returns the shape of a tensor, stored or not, and None for any other value."""
    value = value.form if isinstance(value, Stored) else value
    return list(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else None


def _part(state: Any, keys: Iterable[str]) -> Any:
    """Returns some entries of a module's state, with the versions that tell layers their format."""
    part: Any = OrderedDict((key, state[key]) for key in keys)
    part._metadata = getattr(state, "_metadata", None)
    return part


def _takes_bytes(own: Any) -> bool:
    """Whether a saved tensor can be read straight into a module's own."""
    plain = type(own) is nn.Parameter or (is_distributed(own) and isinstance(own, nn.Parameter))
    return plain and not own.is_meta and own.layout == torch.strided


def _reshape_buffers(
    module: nn.Module, saved: dict[str, Any], new: set[str], undo: ExitStack
) -> None:
    """Gives the module the saved buffers that it lacks, or has in another shape, still unfilled."""
    tensors = (*module.parameters(), *module.buffers())
    known = module.state_dict(keep_vars=True)
    owners = dict(module.named_modules(remove_duplicate=False))
    for key, value in saved.items():
        prefix, _, name = str(key).rpartition(".")
        if (owner := owners.get(prefix)) is None or not isinstance(value, Stored):
            continue
        own = known.get(key)
        is_buffer = name in owner._buffers or (key in new and not hasattr(owner, name))
        if is_buffer and (own is None or own.shape != value.form.shape):
            undo.callback(_restore_buffers, owner, dict(owner._buffers))
            device = next((t.device for t in (own, *tensors) if t is not None), None)
            owner._buffers[name] = torch.zeros_like(value.form, device=device or "cpu")


def _restore_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    module._buffers.clear()
    module._buffers.update(buffers)


def _plan_module(name: str, module: nn.Module, state: Any, undo: ExitStack) -> Callable[[], Any]:
    """Checks a module's state, tries all but its parameters, and returns what loads the whole."""
    own = module.state_dict(keep_vars=True)
    small = {key: value for key, value in own.items() if not isinstance(value, nn.Parameter)}
    saved = state if isinstance(state, dict) else {}
    # Some modules resize their buffers as they load, so only parameters must have the saved shape.
    shapes = [(key, None if key in small else _shape(value)) for key, value in own.items()]
    ops._check_module(name, [(str(key), _shape(value)) for key, value in saved.items()], shapes)
    if any(is_distributed(value) and value.is_meta for value in own.values()):
        raise ValueError(
            f"load_checkpoint: {name} is still on the meta device. Call samestep.initialize() or "
            "its to_empty() first."
        )
    for key, value in saved.items():
        if isinstance(value, Stored) and not _takes_bytes(own[key]):
            saved[key] = value.read_like(own[key])
    # Parameters are too large to copy for an undo, but after that check they cannot fail to load.
    # Buffers and extra state still can, so load those here, where a failure can be undone.
    if not any(is_lazy(value) for value in small.values()):
        undo.callback(module.load_state_dict, copy.deepcopy(_part(own, small)), strict=False)
        module.load_state_dict(_part(state, small), strict=False)

    def load() -> None:
        # Each parameter is read in place, and then stands for itself in the state. So the module's
        # hooks still see one whole state, though no second copy of it exists.
        for key, value in saved.items():
            if isinstance(value, Stored):
                value.read_into(own[key])
                saved[key] = own[key].detach()
        module.load_state_dict(state)

    return load


def plan_parameter(name: str, parameter: nn.Parameter, saved: Any) -> Callable[[], Any]:
    """Checks a parameter that is in no module, and returns what loads it in place."""
    stored = [] if saved is None else [("data", _shape(saved))]
    ops._check_module(name, stored, [("data", list(parameter.shape))])
    return partial(copy_own_part, "load_checkpoint", parameter, saved)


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
    for saved in state["param_groups"][: len(optimizer.param_groups)]:
        if missing := telling - saved.keys():
            raise ValueError(f"it is of another kind than {kind.__name__}, without {min(missing)}")
    for parameter, index in with_saved_numbers(optimizer, state) if stock else ():
        for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
            value = state["state"].get(index, {}).get(key)
            if value is not None and (shape := _shape(value)) != _shape(parameter):
                raise ValueError(f"its {key} {index} is of shape {shape}, not {_shape(parameter)}")


def add_python_options(name: str, optimizer: Optimizer, state: Any) -> None:
    """Completes a state from C++ with the optimizer's own `fused`, `foreach` and the like."""
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        # Only Adam and AdamW have the first of these options, and only SGD has the second.
        ours, theirs = ((g.get("decoupled_weight_decay"), "nesterov" in g) for g in (own, saved))
        if ours != theirs:
            kind = "SGD" if theirs[1] else "AdamW" if theirs[0] else "Adam"
            raise ValueError(
                f"load_checkpoint: the checkpoint's {name} is LibTorch's {kind}; got "
                f"{type(optimizer).__name__}. Pass a torch.optim.{kind}."
            )
        saved.update({key: value for key, value in own.items() if key not in saved})


def _is_stock(item: Any) -> bool:
    """Whether it is an optimizer that loads as torch's do, which never look into a tensor."""
    return (
        isinstance(item, Optimizer)
        and type(item).load_state_dict is Optimizer.load_state_dict
        and type(item).__setstate__.__module__.startswith("torch.")
        and not item._optimizer_load_state_dict_pre_hooks
        and not item._optimizer_load_state_dict_post_hooks
    )


def _load_optimizer(optimizer: Optimizer, state: Any, read: Callable[[Stored, Any], Any]) -> None:
    """Loads a state, with `read` of each tensor that has its parameter's shape in its place."""
    owners = {index: parameter for parameter, index in with_saved_numbers(optimizer, state)}

    def value_of(value: Any, owner: Any) -> Any:
        if not isinstance(value, Stored):
            return value
        large = value.form.dim() > 0 and _shape(value) == _shape(owner)
        return read(value, owner) if large else value.read()

    entries = {
        index: {key: value_of(value, owners.get(index)) for key, value in entry.items()}
        if isinstance(entry, dict)
        else entry
        for index, entry in state["state"].items()
    }
    optimizer.load_state_dict({**state, "state": entries})


def _read_beside(value: Stored, owner: Any) -> torch.Tensor:
    return value.read_like(owner) if is_distributed(owner) else value.read(owner.device)


def _has_shards(item: Any) -> bool:
    """Whether it is an optimizer of DTensors."""
    return isinstance(item, Optimizer) and any(map(is_distributed, optimized_by(item)))


def _plan_stock_optimizer(
    optimizer: Optimizer, state: Any, converted: dict[int, bool]
) -> Callable[[], Any]:
    """Tries a state on a copy of the optimizer, with empty tensors, and returns what loads it."""
    with casts_unreported():
        _load_optimizer(copy.copy(optimizer), state, lambda value, owner: torch.empty(0))

    def load() -> None:
        # The old state goes before the new one is read, so that memory never holds both.
        optimizer.state = defaultdict(dict)
        with saved_dtypes_kept([optimizer], converted):
            _load_optimizer(optimizer, state, _read_beside)

    return load


def depth_to_leave(item: Any) -> int | None:
    """Returns how many dicts deep the tensors lie that plan_load() wants to read itself."""
    if isinstance(item, nn.Module):
        return 1
    return 3 if _is_stock(item) or _has_shards(item) else None


def present_state(item: Any) -> Any:
    """Returns the state that shows where an object of the caller's own kind has DTensors."""
    known = isinstance(item, (nn.Module, Optimizer, PreparedLoader))
    return None if known or not hasattr(item, "state_dict") else item.state_dict()


def conversions(objects: dict[str, Any], saved: dict[str, Stored]) -> dict[int, bool]:
    """Tells, by its id, whether a parameter has another dtype than it was saved in."""
    # An optimizer may be loaded without its model. A saved tensor of a parameter's shape and dtype
    # then stands for that parameter.
    forms = {(stored.form.shape, stored.form.dtype) for stored in saved.values()}
    unchanged = {
        id(parameter): False
        for item in objects.values()
        for parameter in optimized_by(item)
        if (parameter.shape, parameter.dtype) in forms
    }
    return unchanged | {
        id(parameter): parameter.dtype != stored.form.dtype
        for name, module in objects.items()
        if isinstance(module, nn.Module)
        for key, parameter in module.named_parameters()
        if (stored := saved.get(f"objects/{name}/{key}")) is not None
    }


def _put_back(item: Any, state: Any) -> None:
    with saved_dtypes_kept([item], {}):
        item.load_state_dict(state)


def plan_load(
    name: str,
    item: Any,
    state: Any,
    undo: ExitStack,
    varying: set[str] | None,
    converted: dict[int, bool],
) -> Callable[[], Any] | None:
    """Does the part of a load that can fail, and returns a function for the rest, or None.

    Whatever it changes, it registers the reverse with `undo`. The caller calls the function only
    once all objects are known to fit. Raises ValueError if `state` does not fit `item`.
    Unless `varying` is None, a module's buffers take the saved shapes, and it gets those that are
    named there. `converted` is the result of conversions().
    """
    if isinstance(item, PreparedLoader):
        global_batch = state.get("global_batch", 0) if isinstance(state, dict) else 0
        return item._plan_load(state, global_batch)
    try:
        if isinstance(item, nn.Module):
            if varying is not None and isinstance(state, dict):
                _reshape_buffers(item, state, varying, undo)
            return _plan_module(name, item, state, undo)
        if isinstance(item, Optimizer):
            _check_optimizer(item, state)
        if _is_stock(item):
            return _plan_stock_optimizer(item, state, converted)
        # An optimizer replaces its tensors as it loads, so its old state needs no copy.
        keep = copy.copy if isinstance(item, Optimizer) else copy.deepcopy
        undo.callback(_put_back, item, keep(item.state_dict()))
        with saved_dtypes_kept([item], converted):
            if _has_shards(item):
                _load_optimizer(item, state, _read_beside)
            else:
                item.load_state_dict(state)
    except Exception as error:
        if isinstance(error, OSError) or str(error).startswith("load_checkpoint"):
            raise
        raise ValueError(
            f"load_checkpoint: the saved {name} does not fit: {error}. Pass the objects that it "
            "was saved with, built the same way, under the same names."
        ) from error
    return None
