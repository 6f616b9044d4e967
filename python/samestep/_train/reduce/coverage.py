"""Remembers which modules and parameters the reducers of this process have covered.

A step looks after the models of other reducers too, as a GAN needs. Whether a reducer that the
program has dropped still exists is up to the garbage collector, which runs at other moments on each
rank. So coverage belongs to the modules: one that has been in a reducer stays covered for as long
as it lives. A module that is garbage cannot run, so it does not matter when that one goes.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
from torch import nn

from samestep._base.dtensors import is_distributed, local
from samestep._base.warning import warn
from samestep._distributed.group import Group
from samestep._native import ModelFields, ops

#: A module, which stands for its own tensors and not for those of its children, or a parameter.
Member = nn.Module | torch.Tensor
#: The number of the rule "first", in C++'s Combine.
_FIRST = 1
#: Orders the making of reducers and their steps.
_clock = count()
#: By their ids.
_known: dict[int, "Coverage"] = {}


def _keeps_statistics(member: Member) -> bool:
    """Whether it is one of torch's normalizations or observers, whose first write is right."""
    packages = map(sys.modules.get, ("torch.ao.quantization", "torchao.quantization.pt2e"))
    kinds = [getattr(p, k, ()) for p in packages for k in ("ObserverBase", "FakeQuantizeBase")]
    return isinstance(member, (nn.modules.batchnorm._NormBase, *kinds))


def _tables_of(member: Member) -> tuple[Any, Any]:
    """Returns its parameters and its buffers by name. Some may be None."""
    if isinstance(member, nn.Module):
        return member._parameters, member._buffers
    return {"": member}, {}


def parameters_of(member: Member) -> list[torch.Tensor]:
    return [parameter for parameter in _tables_of(member)[0].values() if parameter is not None]


def buffers_of(member: Member) -> list[torch.Tensor]:
    return [buffer for buffer in _tables_of(member)[1].values() if buffer is not None]


class Coverage:
    """What one reducer covers. It outlives the reducer, and keeps no model or group alive."""

    def __init__(self, parts: list[Member], combine: list[tuple[str, str]], checks: bool) -> None:
        self.id, self.checks, self.sharded, self._combine = 0, checks, False, combine
        #: When the reducer was made, and when it last finished a step, by `_clock`.
        self.made, self.stepped = next(_clock), -1
        #: The name of each tensor and the rule by which a step combines its writes, by its id.
        self._described: dict[int, tuple[str, int]] = {}
        self._list(parts)
        ops._combine_rules(combine, [name for name, _, _ in self._named_tensors()], True)

    def _list(self, parts: list[Member]) -> None:
        modules: list[tuple[str, Member]] = []
        for number, part in enumerate(parts):
            if isinstance(part, nn.Module):
                modules += part.named_modules(prefix=str(number) if len(parts) > 1 else "")
        loose = [(str(number), part) for number, part in enumerate(parts) if torch.is_tensor(part)]
        self._members = dict(enumerate((path, weakref.ref(one)) for path, one in modules + loose))

    def members(self) -> dict[int, Member]:
        """Returns those that still live, under numbers that are equal on all ranks."""
        found = ((number, member()) for number, (_, member) in self._members.items())
        return {number: member for number, member in found if member is not None}

    def register(self, number: int, group: Group, sharded: bool) -> None:
        """Takes the members over from older reducers, until one of those makes another step."""
        self.id, self.sharded, self.thread = number, sharded, threading.get_ident()
        self._group = group.process_group and weakref.ref(group.process_group)
        own = set(map(id, self.members().values()))
        for other in list(_known.values()):
            names = [name for name, one in other.members().items() if id(one) not in own]
            left = {name: other._members[name] for name in names}
            other._members = left
            if not left:
                _known.pop(other.id, None)
        _known[number] = self

    def begin_step(self, parts: list[Member]) -> list["Coverage"]:
        """Lists the members anew, and returns the others that the step must look after.

        Those are the ones that this thread used last. Another thread's reducer may be at work.
        """
        self._list(parts)
        self.thread, _known[self.id] = threading.get_ident(), self
        known = sorted(_known.items())
        return [other for _, other in known if other is not self and other.thread == self.thread]

    def end_step(self) -> None:
        self.stepped = next(_clock)

    def is_on(self, group: Group) -> bool:
        return (self._group() if self._group else None) is group.process_group

    def _named_tensors(self) -> Iterator[tuple[str, Any, bool]]:
        """Yields each parameter and buffer, even if it is None, and whether it is a statistic."""
        for number, member in self.members().items():
            statistics, (parameters, buffers) = _keeps_statistics(member), _tables_of(member)
            for name, tensor in (*parameters.items(), *buffers.items()):
                words = f"{self._members[number][0]}.{name}".replace("_orig_mod", "").split(".")
                path = ".".join(filter(None, words)).encode(errors="backslashreplace").decode()
                yield path, tensor, statistics

    def fields(
        self, number: int, parameters: list[Any], buffers: list[Any], trained: bool
    ) -> ModelFields:
        """Describes some of the tensors for C++, as a model of its own for each `number`."""
        keys = list(map(id, (*parameters, *buffers)))
        if not all(key in self._described for key in keys):
            # The first name of a tied tensor counts.
            named = list(self._named_tensors())[::-1]
            rules = ops._combine_rules(self._combine, [name for name, _, _ in named], False)
            self._described = dict.fromkeys(keys, ("", 0)) | {
                id(tensor): (name, rule or _FIRST * statistic)
                for (name, tensor, statistic), rule in zip(named, rules, strict=True)
            }
        names = [self._described[key][0] for key in keys]
        rules = [self._described[key][1] for key in keys]
        own = list(map(local, parameters)) if self.sharded else parameters
        return self.id ^ number, own, list(map(local, buffers)), trained, names, rules


def covered_parameters() -> Iterator[torch.Tensor]:
    """Yields the parameters of all that any reducer covers."""
    for coverage in list(_known.values()):
        for member in coverage.members().values():
            yield from parameters_of(member)


def warn_unless_one_model(group: Group, models: Mapping[str, nn.Module]) -> None:
    """Compares all that these models save and a reducer of this group covers. Collective."""
    if group.process_group is None:
        return
    known = [one for one in list(_known.values()) if one.is_on(group) and one.checks]
    covered = {id(member) for one in known for member in one.members().values()}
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
