"""What samestep must know about a DTensor. Nothing here imports that class, which is slow."""

import math
from typing import Any

import torch


def is_distributed(value: Any) -> bool:
    return hasattr(value, "_local_tensor")


def local(value: Any) -> Any:
    """Returns this rank's part of a DTensor, and any other value as it is."""
    return getattr(value, "_local_tensor", value)


def like(model: Any, own: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that is divided as `model` is, and of which this rank has `own`."""
    if not is_distributed(model):
        return own
    # DTensor.from_local() would move a shard that is offloaded to the CPU back to the GPU.
    return type(model)(own, model._spec, requires_grad=False)  # type: ignore[no-any-return]


def cuts_of(who: str, tensor: Any) -> list[tuple[int, int]]:
    """Returns each mesh dimension that cuts a tensor with the dimension that it cuts, in turn.

    FSDP comes before tensor parallelism in a mesh, but cuts what that has left. Its placement then
    has a `split_factor`, which is the number of those earlier pieces.
    """
    first: list[tuple[int, int]] = []
    last: list[tuple[int, int]] = []
    for along, placement in reversed(list(enumerate(getattr(tensor, "placements", ())))):
        if placement.is_replicate():
            continue
        earlier = getattr(placement, "split_factor", 1)
        dim = getattr(placement, "dim", None)
        pieces = math.prod(tensor.device_mesh.size(other) for other, cut in first if cut == dim)
        if dim is None or earlier not in (1, pieces):
            raise ValueError(
                f"{who}: a DTensor must be sharded or replicated; got one of shape "
                f"{tuple(tensor.shape)} with {tensor.placements}. Call its redistribute() first."
            )
        (first if earlier == 1 else last).insert(0, (along, dim))
    return first + last


def offsets_of(who: str, tensor: Any) -> list[int]:
    """Returns the index, in the whole tensor, of the first element that this rank has."""
    offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
    for along, dim in cuts_of(who, tensor):
        chunk = -(-sizes[dim] // tensor.device_mesh.size(along))
        start = min(sizes[dim], chunk * tensor.device_mesh.get_local_rank(along))
        offsets[dim], sizes[dim] = offsets[dim] + start, min(chunk, sizes[dim] - start)
    if sizes != list(local(tensor).shape) and (math.prod(sizes) or local(tensor).numel()):
        raise ValueError(
            f"{who}: this rank's shard of a DTensor of shape {tuple(tensor.shape)} must have the "
            f"shape {tuple(sizes)}; got {tuple(local(tensor).shape)}. Cut it as torch.chunk does."
        )
    return offsets


def copy_own_part(who: str, target: torch.Tensor, whole: torch.Tensor) -> None:
    """Fills `target`, which may be a DTensor, from a plain tensor of its whole shape."""
    own = local(target).detach()
    for dim, offset in enumerate(offsets_of(who, target)):
        whole = whole.narrow(dim, offset, own.size(dim)) if own.numel() else own
    own.copy_(whole.detach())


def leads_its_copies(tensor: Any) -> bool:
    """Whether this rank is the first of those that have its shard of a DTensor."""
    mesh = tensor.device_mesh
    places = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return 0 in mesh.mesh and not any(at for placement, at in places if placement.is_replicate())
