"""Which of a model's tensors training changes, and the digests by which a resume checks them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from samestep._base.dtensors import is_distributed
from samestep._native import ops

#: For each tensor's name, its dtype and its digest.
Digests = dict[str, tuple[str, int]]


def trained_tensors(model: nn.Module, optimizers: Iterable[Any]) -> dict[str, torch.Tensor]:
    """Returns the buffers in the model's state, and its parameters that are or were trained."""
    stepped = {id(p) for one in optimizers if one is not None for p in getattr(one, "state", ())}
    buffers = set(map(id, model.buffers()))
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(value)
        and (value.requires_grad or id(value) in stepped or id(value) in buffers)
    }


def digests_of(tensors: Mapping[str, torch.Tensor]) -> Digests:
    """Collective for sharded tensors, which are joined one at a time."""
    plain = {name: value for name, value in tensors.items() if not is_distributed(value)}
    digests = dict(zip(plain, ops._digest_each(list(plain.values())), strict=True))
    for name, value in tensors.items():
        if name not in plain:
            digests[name] = ops._digest_each([value.detach().full_tensor()])[0]  # type: ignore[attr-defined]
    return {name: (str(value.dtype), digests[name]) for name, value in tensors.items()}


def differing(model: nn.Module, saved: Digests) -> list[str]:
    """Returns the names of the saved tensors that the model lacks, or has with other values.

    A tensor that now has another dtype was converted on purpose, and is not compared. Collective
    for a sharded model.
    """
    state = model.state_dict()
    alike = {k: state[k] for k in saved if k in state and str(state[k].dtype) == saved[k][0]}
    own = digests_of(alike)
    return [k for k in saved if k not in state or (k in own and own[k][1] != saved[k][1])]


def conversions_since(model: nn.Module, dtypes: Mapping[str, str]) -> dict[int, bool]:
    """Tells, by its id, whether a parameter has another dtype than the one that was saved."""
    named = model.named_parameters()
    return {id(value): str(value.dtype) != dtypes[name] for name, value in named if name in dtypes}


class FrozenParts:
    """Follows what a run has frozen or thawed since it began, and with `modes` put into eval mode.

    Only such changes are saved, so that a resumed program may still begin with other parts frozen.
    """

    def __init__(self, model: nn.Module, modes: bool = False) -> None:
        # Lightning's callbacks for fine-tuning switch the statistics of batch norm too.
        self._model, self._switches = model, ("track_running_stats", *["training"] * modes)
        self._first = self.present()

    def _flags(self) -> dict[str, tuple[Any, str]]:
        """Returns each flag's owner and attribute, by a name."""
        parameters = self._model.named_parameters()
        flags: dict[str, tuple[Any, str]] = {k: (v, "requires_grad") for k, v in parameters}
        for name, module in self._model.named_modules():
            flags.update({f"{name}.{s}": (module, s) for s in self._switches if hasattr(module, s)})
        return flags

    def present(self) -> dict[str, bool]:
        return {name: bool(getattr(*flag)) for name, flag in self._flags().items()}

    def state_dict(self, present: Mapping[str, bool] | None = None) -> dict[str, bool]:
        """Returns the changes up to now, or up to an earlier present()."""
        flags = present or self.present()
        return {name: flag for name, flag in flags.items() if flag != self._first.get(name)}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        for name, flag in self._flags().items():
            if name in state:
                setattr(*flag, state[name])
