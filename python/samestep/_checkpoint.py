"""save_checkpoint and load_checkpoint: which objects go where. C++ writes and reads the file."""

import copy
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from samestep._checks import path_of
from samestep._data.loader import PreparedLoader
from samestep._encoding import Encoder, decode
from samestep._group import Ranks, join
from samestep._model import unwrap
from samestep._native import classes

_REMEDY = "Pass the objects that it was saved with, built the same way, under the same names."


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def _bare(value: Any) -> Any:
    """Without DDP's and torch.compile's wrappers, whose keys would tie a checkpoint to them."""
    while (
        isinstance(value, nn.Module)
        and (inner := getattr(value, "_orig_mod", unwrap(value))) is not value
    ):
        value = inner
    return value


def _ranks(who: str, objects: dict[str, Any]) -> Ranks:
    for name in objects:
        if not name or "/" in name or not name.isprintable():
            raise ValueError(
                f"{who}: a name must be printable, without '/'; got {name!r}. Choose another."
            )
    ranks = join(who)
    ranks.agree(who, {"the names": sorted(objects)}, "Pass the same names on every rank.")
    return ranks


@contextmanager
def _together(ranks: Ranks, who: str) -> Iterator[None]:
    """Collective. If the block raises on any rank, it raises on all."""
    try:
        yield
    except Exception as error:
        ranks.agree(who, {"_error": str(error) or repr(error), "_type": type(error).__name__})
        raise
    for rank, outcome in enumerate(ranks.agree(who, {})):
        if "_error" in outcome:
            kind = {"TypeError": TypeError, "ValueError": ValueError}.get(
                outcome["_type"], RuntimeError
            )
            raise kind(f"{outcome['_error']} (on rank {rank})")


def _run(objects: dict[str, Any]) -> str:
    loaders = {name: item for name, item in objects.items() if isinstance(item, PreparedLoader)}
    return json.dumps(
        {f"{name}.batch_size": item._rules.batch_size for name, item in loaders.items()}
    )


def _raise_if(code: int, message: str) -> None:
    if code:
        raise OSError(code, message)


def save_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Collective. Saves anything with state_dict(), and plain values, in one file.

    Rank 0 writes, and replaces `path` only once the new file is whole. If that fails, every rank
    raises.
    """
    who = "save_checkpoint"
    file, ranks = path_of(who, path), _ranks(who, objects)
    encoder = Encoder()
    nodes: dict[str, Any] = {}
    for name, item in objects.items():
        if isinstance(item, PreparedLoader):
            state = json.dumps(item.gather_state_dict())
            nodes[f"objects/{name}"] = {"loader": state, "global_batch": item._global_batch}
    with _together(ranks, who):
        for name, item in objects.items():
            if not _is_stateful(item):
                nodes[f"values/{name}"] = encoder.encode(item, f"values/{name}")
            elif not isinstance(item, PreparedLoader):
                # On every rank, since some objects gather their state.
                state = _bare(item).state_dict()
                nodes[f"objects/{name}"] = encoder.encode(state, f"objects/{name}")
    texts = {name: json.dumps(node, separators=(",", ":")) for name, node in nodes.items()}
    _raise_if(*classes._Checkpoint().write(ranks.name, file, texts, encoder.tensors, _run(objects)))


def _decoded(name: str, texts: dict[str, str], tensors: dict[str, torch.Tensor]) -> Any:
    if name not in texts:
        return tensors[name]
    try:
        node = json.loads(texts[name])
        if "loader" in node:
            return {**json.loads(node["loader"]), "global_batch": int(node["global_batch"])}
        if "flat" in node:  # A C++ module.
            inside = (key for key in tensors if key.startswith(f"{name}/"))
            return {key[len(name) + 1 :]: tensors[key] for key in inside}
        return decode(node, tensors)
    except Exception as error:
        raise ValueError(
            f"load_checkpoint: Python cannot read the checkpoint's {name!r}: {error!r}. An "
            "optimizer "
            "saved in C++ loads in C++ only; otherwise load another copy."
        ) from None


def _check_module(name: str, module: nn.Module, state: Any) -> None:
    def form(value: Any) -> str:
        shaped = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        return f"of shape {tuple(value.shape)}" if shaped else "present"

    own = module.state_dict(keep_vars=True)
    saved = state if isinstance(state, dict) else {}
    for key in [*own, *saved]:
        if (
            key in saved
            and key in own
            and (not isinstance(own[key], nn.Parameter) or nn.parameter.is_lazy(own[key]))
        ):
            continue  # Some modules resize these as they load.
        forms = [form(side[key]) if key in side else "missing" for side in (saved, own)]
        if forms[0] != forms[1]:
            raise ValueError(
                f"load_checkpoint: {name}.{key} is {forms[0]} in the checkpoint and {forms[1]} in "
                f"the model. {_REMEDY}"
            )


def _check_optimizer(optimizer: torch.optim.Optimizer, state: Any) -> None:
    """torch would take another optimizer's state, or another model's, and fail at the next step."""
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for key in optimizer.defaults.keys() & {"betas", "momentum", "alpha", "lr_decay", "rho"}:
            if key not in saved:
                raise ValueError(
                    f"it is of another kind than {type(optimizer).__name__}: it has no {key}"
                )
        for parameter, index in zip(own["params"], saved["params"], strict=False):
            for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                value = state["state"].get(index, {}).get(key)
                if (
                    type(optimizer).__module__.startswith("torch.")
                    and value is not None
                    and value.shape != parameter.shape
                ):
                    raise ValueError(
                        f"its {key} {index} has shape {tuple(value.shape)}, not "
                        f"{tuple(parameter.shape)}"
                    )


def _plan(name: str, item: Any, state: Any, undo: ExitStack) -> Callable[[], Any] | None:
    """Loads what can be undone. The rest it checks, and returns the step that loads it."""
    if isinstance(item, PreparedLoader):
        item._check_state(state)
        return lambda: item._resume(state, state.get("global_batch", 0))
    try:
        if isinstance(item, nn.Module):
            _check_module(name, item, state)
            # Parameters are checked and large. The rest of a module's state may fail to load.
            small = {
                k: v
                for k, v in item.state_dict(keep_vars=True).items()
                if not isinstance(v, nn.Parameter)
            }
            if not any(nn.parameter.is_lazy(value) for value in small.values()):
                undo.callback(item.load_state_dict, copy.deepcopy(small), strict=False)
                item.load_state_dict({key: state[key] for key in small}, strict=False)
            return lambda: item.load_state_dict(state)
        if isinstance(item, torch.optim.Optimizer):
            _check_optimizer(item, state)
        before = item.state_dict()
        undo.callback(
            item.load_state_dict,
            before if isinstance(item, torch.optim.Optimizer) else copy.deepcopy(before),
        )
        item.load_state_dict(state)
    except Exception as error:
        if str(error).startswith("load_checkpoint"):
            raise
        raise ValueError(
            f"load_checkpoint: the saved {name} does not fit: {error}. {_REMEDY}"
        ) from error
    return None


def load_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Collective. Restores the objects, and returns the plain values, with tensors on the CPU.

    A file that is damaged or does not fit raises ValueError and changes nothing. It warns if the
    torch build, the device model, the thread count or a batch size is not the saved one.
    """
    who = "load_checkpoint"
    file, ranks = path_of(who, path), _ranks(who, objects)
    core = classes._Checkpoint()
    _raise_if(*core.read(ranks.name, file))
    with ExitStack() as undo:
        with _together(ranks, who):
            texts, tensors, changes = core.contents(_run(objects))
            saved = sorted(
                key[8:] for key in texts if key.startswith("objects/") and key.count("/") == 1
            )
            for name, item in objects.items():
                if not hasattr(item, "load_state_dict"):
                    raise TypeError(
                        f"{who}: an object needs load_state_dict(); {name} is a "
                        f"{type(item).__name__}. "
                        "Take plain values from the dict that is returned."
                    )
                if name not in saved:
                    raise ValueError(
                        f"{who}: the checkpoint has no object {name}, only {saved}. {_REMEDY}"
                    )
            plain = (
                key
                for key in {**texts, **tensors}
                if key.startswith("values/") and key.count("/") == 1
            )
            values = {key[7:]: _decoded(key, texts, tensors) for key in plain}
            steps = [
                _plan(name, _bare(item), _decoded(f"objects/{name}", texts, tensors), undo)
                for name, item in objects.items()
            ]
        undo.pop_all()
    for step in filter(None, steps):
        step()
    for change in changes:
        warnings.warn(change, stacklevel=2)
    return values
