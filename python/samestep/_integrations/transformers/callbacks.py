"""Gives a Trainer's callbacks their saved state, which the Trainer by default does not."""

import json
from collections.abc import Iterator
from importlib import import_module
from typing import Any


def _by_class(trainer: Any) -> dict[str, list[Any]]:
    """Returns the callbacks that have a state, by their class's name, as in a checkpoint."""
    exportable = import_module("transformers.trainer_callback").ExportableState
    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, exportable):
            found.setdefault(type(callback).__name__, []).append(callback)
    return found


def states_of(trainer: Any) -> dict[str, list[Any]]:
    """Returns a copy of each callback's state, as it would come back from a checkpoint."""
    states = {name: [one.state() for one in some] for name, some in _by_class(trainer).items()}
    return json.loads(json.dumps(states))  # type: ignore[no-any-return]


def _with_states(trainer: Any, states: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    for name, callbacks in _by_class(trainer).items():
        own = states.get(name, [])
        # For several callbacks of one class, the Trainer appends their states at each save.
        latest = own[-len(callbacks) :] if isinstance(own, list) else [own]
        yield from zip(callbacks, latest, strict=False)


def restore(trainer: Any, saved: dict[str, Any], first: dict[str, Any]) -> None:
    """Restores the callbacks in place, so that the program's references to them stay valid.

    A state has "attributes", and the constructor's "args". The resumed program may pass other
    arguments, such as more patience, so only those come back that have changed since `first`, which
    is states_of() from the start of the saved run.
    """
    began = {id(one): state.get("args", {}) for one, state in _with_states(trainer, first)}
    for callback, state in _with_states(trainer, saved):
        before, present = began.get(id(callback), {}), callback.state()
        changed = {k: v for k, v in state.get("args", {}).items() if v != before.get(k, v)}
        # A callback may keep an argument under another name, which only its constructor knows.
        if changed:
            vars(callback).update(vars(type(callback)(**{**present.get("args", {}), **changed})))
        for name, value in state.get("attributes", {}).items():
            setattr(callback, name, value)


def still_stops(trainer: Any, stopper: str) -> bool:
    """Whether the callback of this class, which stopped the saved run, would stop this one too."""
    return any(
        getattr(callback, "early_stopping_patience_counter", 0)
        >= getattr(callback, "early_stopping_patience", 0)
        for callback in trainer.callback_handler.callbacks
        if type(callback).__name__ == stopper
    )
