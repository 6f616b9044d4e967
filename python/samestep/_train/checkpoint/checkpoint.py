"""save_checkpoint and load_checkpoint: which objects go where. C++ writes and reads the file."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep._base.checks import flag
from samestep._base.warning import warn
from samestep._data.loader.loader import PreparedLoader
from samestep._distributed.group import Group, join
from samestep._distributed.signals import Block
from samestep._native import CheckpointHandle, DraftHandle, ops
from samestep._train.checkpoint.encoding import Encoder
from samestep._train.checkpoint.fit import (
    add_python_options,
    conversions,
    depth_to_leave,
    plan_load,
    plan_parameter,
    present_state,
)
from samestep._train.checkpoint.generators import gather_generators, restore_generators
from samestep._train.checkpoint.places import Place, place_of
from samestep._train.checkpoint.saved import Saved
from samestep._train.ddp import bare_model
from samestep._train.model_state.numbers import numbers_of, set_numbers
from samestep._train.reduce.coverage import warn_unless_one_model
from samestep._train.reduce.open_step import find_open_step


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def meet(who: str, objects: dict[str, Any]) -> Group:
    """Checks that all ranks pass the same valid names, and returns their group. Collective."""
    for name in objects:
        ops._check_name(who, name.encode(errors="surrogatepass"))
    group = join(who)
    group.agree(who, {"the names": sorted(objects)}, "Pass the same names on every rank.")
    return group


def loaders_among(objects: dict[str, Any]) -> dict[str, PreparedLoader]:
    return {k: objects[k] for k in sorted(objects) if isinstance(objects[k], PreparedLoader)}


def _device_of(objects: dict[str, Any]) -> torch.device:
    """Returns this rank's device, if a loader or else a model knows it, and else the CPU."""
    devices = [loader.device for loader in loaders_among(objects).values()] or [
        parameter.device for model in _models(objects).values() for parameter in model.parameters()
    ]
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def save_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Saves rank 0's objects and plain values in one file. Collective over all ranks.

    Rank 0 writes PATH.partial, syncs it and renames it, so a kill or a full disk leaves the
    previous checkpoint whole. A symbolic link at `path` stays, and a file that is replaced passes
    on its mode.

    Save after `optimizer.step()`, or from a handler for SIGTERM or its like. A save inside a
    reducer's backward pass records that step's start; on several ranks, or for a sharded model, it
    is put off until that pass ends. With a loader among the objects, it also saves each rank's
    global generators, and the steps that follow are noted in the file PATH.journal.

    Of sharded tensors, each rank writes its own pieces, to a file in the folder PATH.shards. That
    is just as atomic. Copy or rename the file and the folder together.

    Args:
        path: The file, on storage that all ranks can read, or a URL such as "s3://bucket/file",
            which goes through fsspec.
        **objects: What to save, under the same names on every rank: anything with `state_dict()`,
            and tensors, NumPy arrays, numbers, strings, bytes, paths and containers of those. A
            model is saved without its DDP or torch.compile wrapper.

    Raises:
        OSError: On every rank, if the file cannot be written.
        TypeError: If a value is of another type, or `path` is not a path.
        ValueError: If the ranks pass different names, or a name is empty or holds "/", or if
            they do not see each other's shards.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> samestep.save_checkpoint("run.samestep", model=model, steps=100)
        >>> samestep.load_checkpoint("run.samestep", model=model)
        {'steps': 100}
    """
    save = partial(_save, place := place_of("save_checkpoint", path), objects)
    run = find_open_step([loader._progress for loader in loaders_among(objects).values()])
    # A handler that saves must not run inside this save.
    with Block():
        if run is None:
            save()
        else:
            run.save(place.shown, save)


def _save(place: Place, objects: dict[str, Any]) -> None:
    group = meet("save_checkpoint", objects)
    with closing(place):
        checksum, _, _ = place.write(draft_of(group, objects), group)
        after_save(place.local, checksum, group, objects)


def _models(objects: dict[str, Any]) -> dict[str, nn.Module]:
    return {k: bare_model(item) for k, item in objects.items() if isinstance(item, nn.Module)}


def draft_of(group: Group, objects: dict[str, Any], of_run: bool = False) -> DraftHandle:
    """Describes the objects as they are now, without copying their tensors. Collective.

    If it fails on one rank, the others raise in the draft's agree_on_pieces(), which must follow.
    `of_run` tells that a run will resume from them even if no loader is among them, so it needs its
    generators.
    """
    who, loaders, models = "save_checkpoint", loaders_among(objects), _models(objects)
    checkpoint, encoder, texts = ops._new_checkpoint(), Encoder(), {}
    # Take the generators and the loaders' states first. That is collective, so a rank that had
    # already failed on another object would leave the others waiting here.
    if loaders or of_run:
        checkpoint.add_generators(gather_generators(group, _device_of(objects)))
    for name, loader in loaders.items():
        state, global_batch = loader.gather_state_dict(), loader._progress.handle.global_batch()
        texts[f"objects/{name}"] = ops._loader_text(json.dumps(state), global_batch)
        checkpoint.note_loader(name, loader._rules)
    # Every rank must call state_dict(), for its shards and because for some objects that is
    # collective.
    with group.failing_together(who):
        for name, item in objects.items():
            entry = f"objects/{name}" if _is_stateful(item) else f"values/{name}"
            if entry not in texts:
                value = bare_model(item).state_dict() if _is_stateful(item) else item
                texts[entry] = json.dumps(encoder.encode(value, entry), separators=(",", ":"))
            for key, number in numbers_of(models[name]).items() if name in models else ():
                texts[f"numbers/{name}/{key}"] = json.dumps({"number": json.dumps(number)})
            # A load adds the buffers that a forward pass has made, but must not take parameters for
            # such.
            if isinstance(item, nn.Module) and ops._buffers_have_varied():
                texts[f"buffers/{name}"] = json.dumps(list(dict(models[name].named_buffers())))
        return checkpoint.draft(group.rank == 0, texts, encoder.tensors, encoder.pieces)


def after_save(file: bytes, checksum: int | None, group: Group, objects: dict[str, Any]) -> None:
    """Begins the loaders' journals, and warns if the ranks do not hold one model. Collective.

    The `checksum` of a file that is still being written is None.
    """
    for name, loader in loaders_among(objects).items():
        loader._progress.handle.begin_journal((file, checksum or 0, name), group.rank == 0)
    # This comes last, since a program may have made the warning an error.
    if models := _models(objects):
        warn_unless_one_model(group, models)


def _numbers(texts: dict[str, str], name: str) -> dict[str, float]:
    prefix = f"numbers/{name}/"
    entries = ((key, json.loads(text)) for key, text in texts.items() if key.startswith(prefix))
    return {key.removeprefix(prefix): json.loads(node["number"]) for key, node in entries}


def _varying(checkpoint: CheckpointHandle, texts: dict[str, str], name: str) -> set[str] | None:
    """Returns None if a module's buffers must fit, and else the names of those that it may lack."""
    if not checkpoint.takes_buffer_shapes():
        return None
    return set(map(str, json.loads(texts.get(f"buffers/{name}", "[]"))))


def load_checkpoint(
    path: str | os.PathLike[str], /, *, strict: object = True, **objects: Any
) -> dict[str, Any]:
    """Restores objects from a checkpoint, on any number of ranks. Collective over all ranks.

    If the file is damaged, or any object does not fit on any rank, nothing changes. No code from
    the file is executed. It warns if the torch build, the GPU model, the choice of CPU kernels or
    a loader's `batch_size` is not the saved one, or the CPU if torch's own kernels have run.
    Parameters and the state of torch's optimizers are read a tensor at a time, so memory never
    holds them twice. Whether and how they were sharded does not matter: each rank reads what its
    own objects hold. What C++ saved loads too, except for schedulers and for optimizers other than
    SGD, Adam and AdamW.

    With a loader among the objects, the global generators of torch, NumPy and `random` are restored
    too. After a load of all objects, a reducer compares its steps with the checkpoint's journal. It
    tells the logger "samestep" once that they are equal, or warns of the first that is not.

    Args:
        path: A file from `save_checkpoint` or a `Checkpointer`, or its URL. Every rank reads it.
        strict: Whether it is an error to load a loader and an optimizer, which resumes a run, but
            to leave out another saved object. Any other load may take a part.
        **objects: Objects with `load_state_dict()`, and lone parameters, under the names that they
            were saved with.

    Returns:
        The plain values that were saved, by name, with tensors on the CPU. A subclass of tuple,
            list or dict of your own comes back as the plain type.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the file or a shard is damaged, a shard or an object is missing, an object
            does not fit or is left out, the loader has other data, or the ranks pass different
            names.
        TypeError: If an object has no `load_state_dict()`, or `path` is not a path.

    Example:
        >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2, shuffle=True), seed=0)
        >>> samestep.save_checkpoint("run.samestep", loader=loader, best=0.5)
        >>> batch = next(iter(loader))
        >>> samestep.load_checkpoint("run.samestep", loader=loader)
        {'best': 0.5}
        >>> loader.position
        0
    """
    who = "load_checkpoint"
    # `strict` is also a name that an object can be saved under.
    if _is_stateful(strict):
        objects["strict"], strict = strict, True
    strict, place, group = flag(who, "strict", strict), place_of(who, path), meet(who, objects)
    with closing(place):
        return load_saved(place.open(group), place, group, objects, strict)


def load_saved(
    saved: Saved,
    place: Place,
    group: Group,
    objects: dict[str, Any],
    strict: bool,
    of_run: bool = False,
) -> dict[str, Any]:
    """Does load_checkpoint() with what `place` has opened. Collective.

    `of_run` is as in draft_of().
    """
    who, loaders, checkpoint = "load_checkpoint", loaders_among(objects), saved.handle
    for name, loader in loaders.items():
        checkpoint.note_loader(name, loader._rules)
    # A load must change all objects on all ranks, or none. So first load what can be undone and
    # check the rest, and keep the changes only once every rank has got that far.
    with Block(), ExitStack() as undo:
        with group.failing_together(who):
            changes = checkpoint.changed_settings()
            values = {name: saved.value(f"values/{name}") for name in saved.names("values")}
            generators = checkpoint.generators() if loaders or of_run else {}
            converted = conversions({k: bare_model(v) for k, v in objects.items()}, saved.tensors)
            loads: dict[str, Callable[[], Any] | None] = {}
            numbers = {name: _numbers(saved.texts, name) for name in objects}
            for name, item in objects.items():
                if isinstance(item, nn.Parameter):
                    loads[name] = plan_parameter(name, item, values.get(name))
                    continue
                if not hasattr(item, "load_state_dict"):
                    raise TypeError(
                        f"{who}: an object needs load_state_dict(); {name} is a "
                        f"{type(item).__name__}. Take plain values from the dict that is returned."
                    )
                bare = bare_model(item)
                entry = checkpoint.object_entry(name)
                state = saved.value(entry, depth_to_leave(bare), present_state(bare))
                if isinstance(bare, Optimizer) and saved.is_cpp_optimizer(entry):
                    add_python_options(name, bare, state)
                varying = _varying(checkpoint, saved.texts, name)
                loads[name] = plan_load(name, bare, state, undo, varying, converted)
            if strict and loaders and any(hasattr(o, "param_groups") for o in objects.values()):
                checkpoint.require_whole(list(objects))
        group.agree(who, {}, "")
        undo.pop_all()
        for name, load in loads.items():
            if (warning := load and load()) and name in loaders:
                changes.append(warning)
            if isinstance(objects[name], nn.Module):
                set_numbers(bare_model(objects[name]), numbers[name])
        if loaders or of_run:
            restore_generators(group, _device_of(objects), generators)
            checkpoint.note_resume()
        # An empty pass is followed by a scheduler's step, and torch would warn that the optimizer
        # has not stepped first. It has, in the saved run.
        for item in objects.values() if any(one.position for one in loaders.values()) else ():
            if isinstance(item, Optimizer):
                vars(item)["_opt_called"] = True
        repeats = not changes and checkpoint.should_repeat(list(objects))
        for name, loader in loaders.items():
            journal, shown = (place.local, saved.checksum, name), os.fsencode(place.shown)
            loader._progress.handle.expect_journal(group.name, journal, repeats, shown)
    for change in changes:
        warn(change)
    return values
