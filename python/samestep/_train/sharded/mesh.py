"""Which ranks a sharded model's reducer works with, and whether they start from one model."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from samestep._base.dtensors import cuts_of, is_distributed, local
from samestep._base.nested import digest_text
from samestep._base.warning import warn
from samestep._distributed.group import Group, join
from samestep._foreign.fsdp import Unit
from samestep._native import ops
from samestep._train.sharded.initialize import keyed

_WHO = "GradientReducer"


def _ranks_of(group: Group) -> list[int]:
    own = group.process_group
    return [dist.get_rank()] if own is None else dist.get_process_group_ranks(own)


def data_parallel(
    given: Any, units: list[Unit], parameters: list[torch.Tensor]
) -> tuple[Group, list[Group]]:
    """Returns the ranks that share out a step, and the groups that compute a micro-batch together.

    The first are by default those of FSDP's mesh. The others are those of tensor parallelism.
    """
    tensors: list[Any] = [parameter for parameter in parameters if is_distributed(parameter)]
    meshes = list(dict.fromkeys(tensor.device_mesh for tensor in tensors))
    if given is None and units:
        given = units[0].mesh
    alone = given is None and meshes[0].size() == dist.get_world_size()
    group = Group() if alone else join(_WHO, given)
    ranks, others = _ranks_of(group), {}
    for mesh in dict.fromkeys(unit.mesh for unit in units):
        if mesh.mesh.flatten().tolist() != ranks:
            raise ValueError(
                f"{_WHO}: FSDP's mesh must have the reducer's ranks {ranks}, row by row; got "
                f"{mesh.mesh.tolist()}. Shard all modules on one mesh from init_device_mesh(), "
                "and leave `group` out."
            )
    sharding = {g.group_name for unit in units for g in unit.mesh.get_all_groups()}
    for found in (g for mesh in meshes for g in mesh.get_all_groups()):
        if found.group_name in sharding or found.size() == 1:
            continue
        others[found.group_name] = other = join(_WHO, found)
        if len(shared := set(_ranks_of(other)) & set(ranks)) > 1:
            raise ValueError(
                f"{_WHO}: ranks {sorted(shared)} divide a tensor among them, so they need the same "
                'micro-batches. Pass the data-parallel ranks, such as mesh["dp"], as `group`, both '
                "here and to prepare()."
            )
    return group, list(others.values())


def whole_on_each(group: Group, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns this rank's part of each tensor that all ranks of the group hold alike.

    Only those may be sent from rank 0 to the others, whose own shards would be overwritten.
    """
    ranks = set(_ranks_of(group)) if any(map(is_distributed, tensors)) else set()

    def is_divided(tensor: Any) -> bool:
        cuts = (tensor.device_mesh.get_group(along) for along, _ in cuts_of(_WHO, tensor))
        return any(len(ranks.intersection(dist.get_process_group_ranks(g))) > 1 for g in cuts)

    return [local(tensor) for tensor in tensors if not is_divided(tensor)]


def check_start(group: Group, units: list[Unit]) -> None:
    """Makes HSDP's replicas equal, and warns if the shards may not be of one model. Collective."""
    for unit in units:
        if unit.replicas is not None:
            shards = [local(parameter).detach() for parameter in unit.parameters]
            ops._adopt_rank_0(join(_WHO, unit.replicas).name, shards, [])
    if all(local(parameter) in keyed for unit in units for parameter in unit.parameters):
        return
    state, fresh = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed())
    # Ranks that have drawn nothing have loaded their weights, whatever their seeds are.
    own = "" if torch.equal(state, fresh.get_state()) else digest_text(state)
    remedy = "Call samestep.initialize(), or build the model from one seed before you shard it."
    if len(set(group.agree(_WHO, {}, "", own))) > 1:
        warn(
            "samestep: the ranks have drawn different random numbers, and each keeps its shard of "
            "the weights that it has built. Unless those were loaded, they may depend on the "
            f"number of ranks. {remedy}"
        )
    # DTensor makes this object for its first random op on a GPU. On the CPU it warns by itself.
    if getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None):
        warn(
            "samestep: random numbers were drawn into sharded tensors. If they are the weights, "
            f"those depend on the number of ranks. {remedy}"
        )
