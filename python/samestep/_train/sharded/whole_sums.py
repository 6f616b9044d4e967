"""Makes sums and products of sharded parameters and gradients on the whole tensors.

DTensor would have each rank sum its shard, and then add up the ranks' sums. The rounding would
depend on their number, and so would torch's clipping and optimizers such as Muon or Adafactor. So
between two steps, such an op gathers its arguments, one tensor at a time, and every rank computes
the whole result.
"""

import sys
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from samestep._base.dtensors import copy_own_part, is_distributed

_NAMES = (
    *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp"),
    *("cumsum", "trace", "norm", "linalg_vector_norm", "linalg__powsum"),
    *("_foreach_norm", "_foreach_powsum"),
    *("dot", "vdot", "mv", "mm", "bmm"),
    *("addmv", "addmm", "baddbmm", "addmv_", "addmm_", "baddbmm_"),
)
#: The meshes of the parameters that reducers have trained.
_meshes: set[Any] = set()


def _module() -> Any:
    return sys.modules["torch.distributed.tensor"]


def _handlers() -> dict[Any, Any]:
    return _module().DTensor._op_dispatcher._custom_op_handlers  # type: ignore[no-any-return]


@cache
def _ops() -> list[Any]:
    packets = (getattr(torch.ops.aten, name) for name in _NAMES if hasattr(torch.ops.aten, name))
    every = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [op for op in every if op not in _handlers()]


def _is_divided(value: Any) -> bool:
    known = is_distributed(value) and value.device_mesh in _meshes
    return known and not all(placement.is_replicate() for placement in value.placements)


def _whole(value: Any) -> Any:
    """The strides are those of the tensor unsharded, since they choose among kernels."""
    if not is_distributed(value):
        return value
    full = value.detach().full_tensor()
    if full.stride() == value.stride() or 0 in value.stride():
        return full
    return full.new_empty_strided(value.shape, value.stride()).copy_(full)


def _as_dtensor(divided: list[Any], whole: torch.Tensor) -> Any:
    """A result is divided as an argument of its shape is, so that it can update that in place."""
    mesh, tensors = divided[0].device_mesh, _module()
    result = tensors.DTensor.from_local(whole, mesh, [tensors.Replicate()] * mesh.ndim)
    alike = (one for one in divided if one.shape == whole.shape and one.device_mesh == mesh)
    model = next(alike, None)
    return result if model is None else result.redistribute(placements=model.placements)


def _on_whole_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    divided = list(filter(_is_divided, tree_leaves((args, kwargs))))
    if not divided:
        del _handlers()[op]
        try:
            return op(*args, **kwargs)
        finally:
            _handlers()[op] = _on_whole_tensors
    if isinstance(args[0], list) and len(args[0]) > 1:
        return [_on_whole_tensors(op, ([one], *args[1:]), kwargs)[0] for one in args[0]]
    result = op(*tree_map(_whole, args), **tree_map(_whole, kwargs))
    if op._schema.is_mutable:
        copy_own_part(str(op), target := kwargs.get("out", args[0]), result)
        return target
    return tree_map(partial(_as_dtensor, divided), result)


def make_sums_whole(parameters: Iterable[Any]) -> None:
    """Call it when a step has ended."""
    _meshes.update(parameter.device_mesh for parameter in parameters if is_distributed(parameter))
    if _meshes:
        _handlers().update(dict.fromkeys(_ops(), _on_whole_tensors))


def leave_sums_alone() -> None:
    """Call it before a step, in which tensor parallelism must multiply its shards as it does."""
    for op in _ops() if _meshes else ():
        _handlers().pop(op, None)
