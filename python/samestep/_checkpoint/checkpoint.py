"""save_checkpoint and load_checkpoint: which objects go where. C++ writes and reads the file."""

import json
import os
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from samestep._checkpoint.encoding import Encoder, decode
from samestep._checkpoint.fit import plan_load
from samestep._checks import path_of
from samestep._group import Group, join
from samestep._loader.loader import PreparedLoader
from samestep._model import unwrap
from samestep._native import CheckpointHandle, ops


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def _bare(value: Any) -> Any:
    """Without DDP's and torch.compile's wrappers, whose keys would tie a checkpoint to them."""
    while isinstance(value, nn.Module):
        if (inner := getattr(value, "_orig_mod", unwrap(value))) is value:
            break
        value = inner
    return value


def _meet(who: str, objects: dict[str, Any]) -> Group:
    """Collective. Checks the objects' names, and returns the group of all ranks."""
    for name in objects:
        ops._check_name(who, name.encode(errors="surrogatepass"))
    group = join(who)
    group.agree(who, {"the names": sorted(objects)}, "Pass the same names on every rank.")
    return group


def _note_loaders(checkpoint: CheckpointHandle, objects: dict[str, Any]) -> None:
    for name, item in objects.items():
        if isinstance(item, PreparedLoader):
            rules = item._rules
            checkpoint.note_loader(name, rules.batch_size, rules.batched, rules.lanes)


def _raise_if(code: int, message: str) -> None:
    if code:
        raise OSError(code, message)


def save_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Collective. Saves anything with state_dict(), and plain values, in one file.

    Rank 0 writes, and replaces `path` only once the new file is whole. If that fails, every rank
    raises.
    """
    who = "save_checkpoint"
    file, group = path_of(who, path), _meet(who, objects)
    checkpoint, encoder, texts = ops._checkpoint(), Encoder(), {}
    _note_loaders(checkpoint, objects)
    # A loader's state may be collective, so all are taken before anything can fail on one rank.
    for name, item in objects.items():
        if isinstance(item, PreparedLoader):
            state, global_batch = item.gather_state_dict(), item._progress.handle.global_batch()
            texts[f"objects/{name}"] = ops._loader_text(json.dumps(state), global_batch)
    # Every rank asks for the other states, although only rank 0 writes: some objects gather theirs.
    with group.failing_together(who):
        for name, item in objects.items():
            entry = f"objects/{name}" if _is_stateful(item) else f"values/{name}"
            if entry not in texts:
                value = _bare(item).state_dict() if _is_stateful(item) else item
                texts[entry] = json.dumps(encoder.encode(value, entry), separators=(",", ":"))
    _raise_if(*checkpoint.write(group.name, file, texts, encoder.tensors))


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
            "optimizer saved in C++ loads in C++ only; otherwise load another copy."
        ) from None


def load_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Collective. Restores the objects, and returns the plain values, with tensors on the CPU.

    A file that is damaged or does not fit raises ValueError and changes nothing. It warns if the
    torch build, the device model, the thread count or a batch size is not the saved one.
    """
    who = "load_checkpoint"
    file, group, checkpoint = path_of(who, path), _meet(who, objects), ops._checkpoint()
    _raise_if(*checkpoint.read(group.name, file))
    _note_loaders(checkpoint, objects)
    with ExitStack() as undo:
        with group.failing_together(who):
            texts, tensors = checkpoint.contents()
            changes, values, steps = checkpoint.changed_settings(), {}, []
            for entry in {**texts, **tensors}:
                if entry.startswith("values/") and entry.count("/") == 1:
                    values[entry.removeprefix("values/")] = _decoded(entry, texts, tensors)
            for name, item in objects.items():
                if not hasattr(item, "load_state_dict"):
                    raise TypeError(
                        f"{who}: an object needs load_state_dict(); {name} is a "
                        f"{type(item).__name__}. Take plain values from the dict that is returned."
                    )
                state = _decoded(checkpoint.object_entry(name), texts, tensors)
                steps.append(plan_load(name, _bare(item), state, undo))
        group.agree(who, {}, "")
        undo.pop_all()
    for step in filter(None, steps):
        step()
    for change in changes:
        warnings.warn(change, stacklevel=2)
    return values
