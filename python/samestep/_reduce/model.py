"""What a reducer covers, and which other reducers are alive."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep._group import Group, join
from samestep._native import ModelFields, ops
from samestep._sharded.fsdp import Sharding
from samestep._sharded.mesh import check_start, data_parallel, with_cpu_backend
from samestep._sharded.rounds import Parts
from samestep._sharded.tensors import is_distributed, local
from samestep._sharded.updates import watch_optimizers
from samestep._warning import Warner, warn

_WHO = "GradientReducer"
_live: "weakref.WeakSet[Model]" = weakref.WeakSet()
_live_lock = threading.Lock()


def _check_module(model: nn.Module) -> None:
    """Refuses a model that communicates by itself."""
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if isinstance(module, nn.SyncBatchNorm):
            raise ValueError(
                "GradientReducer: SyncBatchNorm mixes ranks, so its result depends on their "
                "number. Use BatchNorm, GroupNorm or LayerNorm."
            )
        if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
            raise ValueError(
                f"GradientReducer: it replaces DDP and FSDP1; got a {type(module).__name__}. Pass "
                "the plain model, without giving it to prepare(), or shard it with fully_shard."
            )


def _parts_of(model: Any) -> list[nn.Module | torch.Tensor]:
    """Checks the constructor's argument, and returns its modules and parameters."""
    # A set is refused because its sequence differs between ranks.
    single = isinstance(model, (nn.Module, torch.Tensor, str, Mapping, set, frozenset))
    parts = list(model) if isinstance(model, Iterable) and not single else [model]
    for part in parts:
        if isinstance(part, nn.Module):
            _check_module(part)
        elif not isinstance(part, torch.Tensor):
            raise TypeError(
                "GradientReducer: the model must be a Module, or a list of modules and parameters; "
                f"got {part!r:.80}. Pass one of those."
            )
        elif not part.is_leaf:
            raise ValueError(
                f"GradientReducer: a tensor of shape {tuple(part.shape)} was computed from others, "
                "for example by .to(), so it gets no gradient. Pass the one that the optimizer has."
            )
    if not parts:
        raise ValueError("GradientReducer: the list is empty. Pass modules and parameters.")
    return parts


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        groups = optimizer.param_groups
        warn(ops._stepped_outsider([tensor for group in groups for tensor in group["params"]]))


@cache
def _watch_outsiders() -> None:
    """Has every optimizer of this process report what it steps; see csrc/reduce/outsiders.h."""
    register_optimizer_step_pre_hook(_before_any_step)


class View(NamedTuple):
    """A reducer's model and those of this thread's other reducers, as a step begins."""

    #: Those of the reducer itself come first. The second list has only reducers of the same ranks.
    fields: list[ModelFields]
    parts: list[Parts]
    #: Each module comes once, under a key that is equal on all ranks.
    modules: dict[str, nn.Module]


class Model:
    """A reducer's modules and parameters, with its C++ half. Making one is collective."""

    def __init__(self, model: Any, group: Any, overlap: bool) -> None:
        self._parts, self.overlap = _parts_of(model), overlap
        modules = self._modules()
        sharding, loose = self._divided(modules)
        parameters = self._parameters()
        if any(nn.parameter.is_lazy(p) for p in parameters):
            raise ValueError("GradientReducer: the model has lazy parameters. Run it once first.")
        self.sharded = any(map(is_distributed, parameters))
        #: The groups of tensor parallelism that this rank is in.
        self.companions: list[Group] = []
        if not self.sharded:
            self.group = join(_WHO, group, parameters[0].device if parameters else None)
        elif any(parameter.is_meta for parameter in parameters):
            raise ValueError(
                f"{_WHO}: the model is still on the meta device. Call samestep.initialize() first."
            )
        else:
            self.group, self.companions = data_parallel(group, sharding.units, parameters)
        self._id = ops._adopt_rank_0(self.group.name, list(map(local, loose)), _buffers(modules))
        if sharding.units:
            check_start(self.group, sharding.units)
            watch_optimizers()
        self.handle, self.warn = ops._reduction(overlap, True), Warner()
        #: The thread that used it last. Another thread's reducer may be at work, so it is left
        #: alone.
        self._thread = threading.get_ident()
        if self.group.size > 1:
            _watch_outsiders()
        with _live_lock:
            _live.add(self)

    @cached_property
    def host(self) -> Group:
        """The group in which the ranks meet during an interleaved step. Collective at first."""
        return with_cpu_backend(self.group)

    def _parameters(self) -> list[torch.Tensor]:
        lists = (
            part.parameters() if isinstance(part, nn.Module) else [part] for part in self._parts
        )
        return [parameter for parameters in lists for parameter in parameters]

    def _modules(self) -> list[nn.Module]:
        return [m for part in self._parts if isinstance(part, nn.Module) for m in part.modules()]

    def _divided(self, modules: list[nn.Module]) -> Parts:
        # FSDP puts its shards back into the modules here, so the parameters are listed afterwards.
        sharding = Sharding(modules)
        managed = {id(parameter) for unit in sharding.units for parameter in unit.parameters}
        loose = {id(p): p for p in self._parameters() if id(p) not in managed}
        return Parts(sharding, list(loose.values()))

    def with_the_others(self) -> View:
        self._thread = threading.get_ident()
        with _live_lock:
            others = [m for m in _live if m is not self and m._thread == self._thread]
        fields, all_parts = [], []
        keys: dict[int, tuple[str, nn.Module]] = {}
        for model in (self, *sorted(others, key=lambda other: other._id)):
            modules = model._modules()
            parts = model._divided(modules)
            loose = list(map(local, parts.loose)) if model.sharded else parts.loose
            fields.append((model._id, loose, _buffers(modules), model.handle.trained()))
            if model.group == self.group:
                all_parts.append(parts)
            for number, module in enumerate(modules):
                keys.setdefault(id(module), (f"{model._id}/{number}", module))
        return View(fields, all_parts, dict(keys.values()))


def _buffers(modules: list[nn.Module]) -> list[torch.Tensor]:
    return [local(b) for module in modules for b in module._buffers.values() if b is not None]
