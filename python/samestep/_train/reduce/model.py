"""What a reducer covers, and which other reducers are alive."""

import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep._base.dtensors import is_distributed, local
from samestep._base.warning import warn
from samestep._distributed.group import Group, join
from samestep._foreign.fsdp import Sharding
from samestep._native import ModelFields, ops
from samestep._train.sharded.mesh import check_start, data_parallel, whole_on_each, with_cpu_backend
from samestep._train.sharded.rounds import Parts
from samestep._train.sharded.updates import watch_optimizers

_WHO = "GradientReducer"
_live: "weakref.WeakSet[Model]" = weakref.WeakSet()
_live_lock = threading.Lock()
#: The number of the rule "first", in C++'s Combine.
_FIRST = 1


def _check_module(model: nn.Module) -> None:
    """Refuses a model that communicates by itself."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise ValueError(
                "GradientReducer: SyncBatchNorm mixes ranks, so its result depends on their "
                "number. Use BatchNorm, GroupNorm or LayerNorm."
            )
        fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        if isinstance(module, (nn.parallel.DistributedDataParallel, fsdp1)):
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


def checked_combine(who: str, combine: Any) -> list[tuple[str, str]]:
    pairs = combine.items() if isinstance(combine, Mapping) else [(combine, combine)]
    if combine is not None and not (
        isinstance(combine, Mapping)
        and all(isinstance(text, str) for pair in pairs for text in pair)
    ):
        raise TypeError(
            f"{who}: combine must map patterns to rules; got {combine!r:.80}. Pass a dict such as "
            '{"*.load": "sum"}.'
        )
    ops._combine_rules(rules := list((combine or {}).items()), [], False)
    return rules


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether it is one of torch's normalizations or observers, whose first write is right."""
    packages = map(sys.modules.get, ("torch.ao.quantization", "torchao.quantization.pt2e"))
    kinds = [
        getattr(p, name, ()) for p in packages for name in ("ObserverBase", "FakeQuantizeBase")
    ]
    return isinstance(module, (nn.modules.batchnorm._NormBase, *kinds))


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        groups = optimizer.param_groups
        if text := ops._stepped_outsider(
            [tensor for group in groups for tensor in group["params"]]
        ):
            raise ValueError(text)


@cache
def _watch_outsiders() -> None:
    """Has every optimizer report what it steps; see csrc/train/reduce/outsiders.h."""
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

    def __init__(
        self, model: Any, group: Any, overlap: bool, combine: list[tuple[str, str]], checks: bool
    ) -> None:
        self._parts, self.overlap, self.checks = _parts_of(model), overlap, checks
        self._combine = combine
        #: The ids of the tensors that the last step had, with their names and their rules.
        self._described: tuple[list[int], list[str], list[int]] = [], [], []
        ops._combine_rules(self._combine, [name for name, _, _ in self._named_tensors()], True)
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
        self.device = parameters[0].device if parameters else torch.device("cpu")
        shared = (whole_on_each(self.group, tensors) for tensors in (loose, _buffers(modules)))
        self._id = ops._adopt_rank_0(self.group.name, *shared)
        if sharding.units:
            check_start(self.group, sharding.units)
            watch_optimizers()
        self.handle = ops._reduction(overlap, checks, True)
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

    def _named_tensors(self) -> Iterator[tuple[str, Any, bool]]:
        """Yields each parameter and buffer, even if it is None, and whether it is a statistic."""
        for number, part in enumerate(self._parts):
            prefix = str(number) if len(self._parts) > 1 or torch.is_tensor(part) else ""
            if not isinstance(part, nn.Module):
                yield prefix, part, False
                continue
            for path, module in part.named_modules(prefix=prefix):
                path, statistics = (
                    path.replace("_orig_mod", "").strip("."),
                    _keeps_statistics(module),
                )
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    yield f"{path}.{name}".replace("..", ".").lstrip("."), tensor, statistics

    def _describe(self, tensors: list[torch.Tensor]) -> tuple[list[str], list[int]]:
        """Returns the name of each tensor, and the rule by which a step combines its writes."""
        if self._described[0] != (ids := list(map(id, tensors))):
            known = {id(t): (name, own) for name, t, own in reversed(list(self._named_tensors()))}
            found = [known.get(key, ("", False)) for key in ids]
            names = [name.encode(errors="backslashreplace").decode() for name, _ in found]
            rules = zip(ops._combine_rules(self._combine, names, False), found, strict=True)
            self._described = ids, names, [rule or _FIRST * own for rule, (_, own) in rules]
        return self._described[1:]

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
            buffers = _buffers(modules)
            described = model._describe([*parts.loose, *buffers])
            buffers = list(map(local, buffers))
            fields.append((model._id, loose, buffers, model.handle.trained(), *described))
            if model.group == self.group:
                all_parts.append(parts)
            for number, module in enumerate(modules):
                keys.setdefault(id(module), (f"{model._id}/{number}", module))
        return View(fields, all_parts, dict(keys.values()))


def _buffers(modules: list[nn.Module]) -> list[torch.Tensor]:
    return [b for module in modules for b in module._buffers.values() if b is not None]


def warn_unless_one_model(group: Group, models: Mapping[str, nn.Module]) -> None:
    """Compares all that these models save and a reducer of this group covers. Collective."""
    if group.process_group is None:
        return
    with _live_lock:
        reducers = [model for model in _live if model.group == group and model.checks]
    covered = {id(module) for reducer in reducers for module in reducer._modules()}
    tensors = {
        ascii(".".join(filter(None, (name, path, key))))[1:-1]: tensor
        for name, model in models.items()
        for path, module in model.named_modules()
        if id(module) in covered
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and not is_distributed(tensor)
        if key not in getattr(module, "_non_persistent_buffers_set", ())
    }
    warn(ops._compare_models(group.name, tensors))
