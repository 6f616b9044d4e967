"""Finds the models behind an optimizer's parameters, so that a trace covers all their tensors."""

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakTensorKeyDictionary

from samestep._base.dtensors import local
from samestep._native import ops


def _filled(table: Any) -> list[tuple[str, torch.Tensor]]:
    return [(name, local(t)) for name, t in table.items() if t is not None and not is_lazy(t)]


def _roots_of(parameters: list[torch.Tensor]) -> list[nn.Module]:
    """Returns the outermost modules that hold any of the parameters, in a repeatable sequence.

    A parameter does not know its module, and a hook on all modules would change what torch.compile
    compiles. So this looks through all objects, once for each new model.
    """
    found = (item for item in gc.get_objects() if nn.Module in type(item).__mro__)
    modules = [m for m in found if {"_modules", "_parameters", "_buffers"} <= vars(m).keys()]
    inner = {id(child) for module in modules for child in module._modules.values()}
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    ranked = []
    for root in (module for module in modules if id(module) not in inner):
        tree = list(nn.Module.modules(root))
        held = [numbers[id(p)] for m in tree for p in m._parameters.values() if id(p) in numbers]
        if held:
            ranked.append(((min(held), -len(tree), type(root).__name__), root))
    return [root for _, root in sorted(ranked, key=lambda pair: pair[0])]


class _Holder:
    """The tensors of one module, or those of an optimizer that are in none.

    When their owner is freed, as a model is when `main()` returns, their digests are taken at once.
    So the trace sees their last values without keeping them in memory.
    """

    def __init__(self, owner: object, path: str, parameters: Any, buffers: Any) -> None:
        self.path, self.parameters, self.buffers = path, parameters, buffers
        self._last: list[int] | None = None
        #: The submodules, and the ids of those that have holders of their own.
        self._inner = getattr(owner, "_modules", {})
        self._followed = set(map(id, self._inner.values()))
        self.owner = weakref.ref(owner, self._retire)

    def _retire(self, owner: object) -> None:
        self._last = self.digests()
        self.parameters, self.buffers, self._inner = {}, {}, {}

    def digests(self) -> list[int]:
        if self._last is not None:
            return self._last
        added = [m for m in self._inner.values() if m is not None and id(m) not in self._followed]
        tables = [self.parameters, self.buffers]
        tables += [t for new in added for m in new.modules() for t in (m._parameters, m._buffers)]
        return ops._digest_each([tensor for table in tables for _, tensor in _filled(table)])


class Models:
    """All modules and parameters that this process has trained under a trace."""

    def __init__(self) -> None:
        self._holders: list[_Holder] = []
        #: The holder of each module that is alive, by the module's id.
        self._of_module: dict[int, _Holder] = {}
        #: For each parameter that has been stepped, the holders of its whole model. A sharded one
        #: is known by its shard, since a weak reference to itself would break Module.to().
        self._of_parameter: WeakTensorKeyDictionary = WeakTensorKeyDictionary()

    def _holder(self, path: str, module: nn.Module) -> _Holder:
        known = self._of_module.get(id(module))
        if known is None or known.owner() is not module:
            # The tables are followed and not their tensors, which a module may replace.
            known = _Holder(module, path, module._parameters, module._buffers)
            self._of_module[id(module)] = known
            self._holders.append(known)
        return known

    def add(self, optimizer: object, parameters: list[torch.Tensor]) -> None:
        """Starts to follow the models of those parameters that are new."""
        if not (new := [p for p in parameters if local(p) not in self._of_parameter]):
            return
        for root in _roots_of(new):
            model = [self._holder(*named) for named in nn.Module.named_modules(root)]
            for parameter in (p for holder in model for p in holder.parameters.values()):
                if parameter is not None:
                    self._of_parameter.setdefault(local(parameter), model)
        if bare := {str(i): p for i, p in enumerate(new) if local(p) not in self._of_parameter}:
            self._holders.append(_Holder(optimizer, "", bare, {}))
            self._of_parameter.update({local(parameter): [] for parameter in bare.values()})

    def buffers(self, parameters: list[torch.Tensor]) -> tuple[list[torch.Tensor], bytes]:
        """Returns the buffers of these parameters' models, and their names as one text.

        Other models are left out, or the time at which a finished one is freed would show.
        """
        models = {id(model := self._of_parameter.get(local(p), ())): model for p in parameters}
        holders = {id(holder): holder for model in models.values() for holder in model}.values()
        named = [(f"{h.path}.{name}", t) for h in holders for name, t in _filled(h.buffers)]
        names = " ".join("_".join(name.lstrip(".").split()) for name, _ in named)
        return [tensor for _, tensor in named], names.encode(errors="replace")

    def last_digests(self) -> list[int]:
        """Returns a digest for every tensor that was ever followed."""
        return [digest for holder in self._holders for digest in holder.digests()]
