"""Clips gradients by a norm whose bits depend on their values alone."""

from collections.abc import Iterable
from typing import Any

import torch

from samestep._base.checks import flag
from samestep._base.dtensors import cuts_of, local
from samestep._foreign.fsdp import shards_of_gathered
from samestep._native import ops


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Scales gradients in place so that their joint norm is at most `max_norm`, as torch's does.

    The norm is summed in integers, so it does not depend on the sequence of the parameters, on
    their strides, on the thread count or on how they are cut into pieces. It agrees with torch's to
    rounding. It is collective if the parameters are sharded, and otherwise does not communicate.

    Args:
        parameters: A tensor or several. Those without a gradient are skipped, and a tied one counts
            once.
        max_norm: The largest norm to leave, from 0. With infinity, the norm is only measured.
        norm_type: 1, 2 or "inf".
        error_if_nonfinite: Whether a norm that is NaN or infinite raises. Otherwise it spreads to
            the gradients, as in torch.

    Returns:
        The norm that the gradients had, in float32, or in float64 if any of them is. It is a
            plain tensor, and equal on all ranks.

    Raises:
        TypeError: If `parameters` holds something other than tensors, or a number is none.
        ValueError: If `max_norm` or `norm_type` is out of range, or a gradient is a partial sum.
        RuntimeError: Under `error_if_nonfinite`. The gradients then stay as they were.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> samestep.clip_grad_norm_(weight, 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    who = "clip_grad_norm_"
    single = isinstance(parameters, torch.Tensor) or not isinstance(parameters, Iterable)
    tensors = [parameters] if single else list(parameters)
    checked = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    if len(checked) != len(tensors):
        raise TypeError(
            f"{who}: parameters must be tensors; got {parameters!r:.80}. Pass model.parameters()."
        )
    try:
        numbers = float(max_norm), float(norm_type)
    except (TypeError, ValueError):
        raise TypeError(
            f"{who}: max_norm and norm_type must be numbers; got {max_norm!r:.40} and "
            f"{norm_type!r:.40}. Pass floats."
        ) from None
    strict = flag(who, "error_if_nonfinite", error_if_nonfinite)
    # The gradients, by the names of the groups that they are divided among.
    divided: dict[tuple[str, ...], list[torch.Tensor]] = {}
    shards = shards_of_gathered()
    for parameter in {id(tensor): shards.get(id(tensor), tensor) for tensor in checked}.values():
        gradient: Any = parameter.grad
        if gradient is not None:
            cuts = cuts_of(who, gradient)
            names = tuple(gradient.device_mesh.get_group(along).group_name for along, _ in cuts)
            divided.setdefault(names, []).append(local(gradient))
    return ops._clip_grad_norm([(v, list(k)) for k, v in divided.items()], *numbers, strict)
