"""Finds what a run trains with and its Checkpointer would not save; see unsaved.h in
csrc/train/checkpoint. That has the rules for loaders and parameters. Only Python can list the
optimizers and schedulers of a process, so the rule for those is here."""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from samestep._data.loader.loader import PreparedLoader
from samestep._native import ops
from samestep._train.checkpoint.checkpoint import loaders_among
from samestep._train.reduce.coverage import covered_parameters


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [one for group in getattr(optimizer, "param_groups", ()) for one in group["params"]]


def _identity(item: Any) -> int:
    """Returns a number that an optimizer shares with its wrappers, since they show its state."""
    return id(getattr(item, "state", item) if isinstance(item, Optimizer) else item)


def _mark(item: Optimizer | LRScheduler) -> object:
    """Returns something that changes once the item has done what a resume would forget."""
    if isinstance(item, LRScheduler):
        return getattr(item, "last_epoch", None)
    # The state of one parameter stands for all, since this is asked in every step.
    state: object = next(filter(None, item.state.values()), {})
    leaves = tree_leaves([state, [group.get("lr") for group in item.param_groups]])
    return [(id(one), one._version) if torch.is_tensor(one) else repr(one) for one in leaves]


class Unsaved:
    """Watches a run from the moment at which it has resumed. Its methods raise ValueError."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects, self._loaders = objects, ops._unsaved_loaders()
        for loader in loaders_among(objects).values():
            self._loaders.note_saved(loader._progress.handle)
        self._weights = [item for item in objects.values() if isinstance(item, nn.Parameter)]
        for item in objects.values():
            self._weights += item.parameters() if isinstance(item, nn.Module) else ()
        self._is_first = True
        # One that changes neither a saved model nor a reducer's is another program's business.
        ours = set(map(id, (*self._weights, *covered_parameters())))
        listed, kinds = set(map(_identity, objects.values())), (Optimizer, LRScheduler)
        self._marks = weakref.WeakKeyDictionary(
            (item, _mark(item))
            for item in gc.get_objects()
            if issubclass(type(item), kinds) and _identity(item) not in listed
            if not ours.isdisjoint(map(id, _parameters_of(getattr(item, "optimizer", item))))
        )

    def check(self) -> None:
        """Looks at what has happened since the last call."""
        # This waits for the first step, since taking a state may change an optimizer that has none
        # yet, as torch's get_state_dict() does.
        if self._is_first:
            self._require_parameters()
            self._is_first = False
        changed = [item for item, mark in self._marks.items() if _mark(item) != mark]
        if not (self._loaders.look() or changed):
            return

        def note(item: Optimizer | LRScheduler, state_dict: Callable[[], Any]) -> Any:
            self._marks.pop(item, None)
            return state_dict()

        with ExitStack() as undo:
            for item in changed:
                if "state_dict" in vars(item):
                    undo.callback(setattr, item, "state_dict", item.state_dict)
                else:
                    undo.callback(delattr, item, "state_dict")
                vars(item)["state_dict"] = partial(note, item, item.state_dict)
            self._tensors_in_states()
        self._loaders.require_saved()
        for item in changed:
            if item in self._marks:
                kind = "an optimizer" if isinstance(item, Optimizer) else "a scheduler"
                ops._refuse_unsaved(f"{kind} ({type(item).__name__})")

    def _tensors_in_states(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Takes all states. Returns the models' tensors, and those of the caller's objects."""
        saved: list[torch.Tensor] = []
        held: list[torch.Tensor] = []
        for item in self._objects.values():
            state = {} if isinstance(item, (nn.Parameter, PreparedLoader)) else item.state_dict()
            if not isinstance(item, (Optimizer, LRScheduler)):
                tensors = filter(torch.is_tensor, tree_leaves(state))
                (saved if isinstance(item, nn.Module) else held).extend(tensors)
        return saved, held

    def _require_parameters(self) -> None:
        listed = set(map(id, self._weights))
        for name, item in self._objects.items():
            # A subclass, such as a DTensor, need not be the object that its module shows just now.
            plain = [one for one in _parameters_of(item) if type(one) is nn.Parameter]
            if others := [one for one in plain if id(one) not in listed]:
                saved, held = self._tensors_in_states()
                if what := ops._unsaved_parameter(name, others, self._weights + saved, held):
                    ops._refuse_unsaved(what)
