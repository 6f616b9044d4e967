"""prepare(): checks its options, and hands each object to what prepares its kind."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from samestep._checks import choice, flag, integer, seed_of
from samestep._data.build import build_loader
from samestep._data.options import Options
from samestep._group import Ranks, choose_device, join, timeout_of
from samestep._model import prepare_model

_WHO = "prepare"


def _explicit_ranks(size: Any, rank: Any, conflicts: dict[str, bool]) -> Ranks:
    if size is None or (rank is None and size != 1):
        raise ValueError(
            f"prepare: num_processes and process_index go together; got {size} and {rank}. Pass "
            "both or neither."
        )
    for name, present in conflicts.items():
        if present:
            raise ValueError(
                f"prepare: num_processes and process_index mean no communication, which {name} "
                "needs. Leave them out, or prepare the loader alone."
            )
    size = integer(_WHO, "num_processes", size, 1, 2**20)
    return Ranks(integer(_WHO, "process_index", 0 if rank is None else rank, 0, size - 1), size)


def prepare(
    *objects: Any,
    seed: int | None = None,
    order: Literal["torch", "stateless"] = "torch",
    use_seedable_sampler: bool = True,
    split_batches: bool = False,
    even_batches: bool = True,
    dispatch_batches: bool = False,
    slice_fn_for_dispatch: Callable[..., Any] | None = None,
    rng: Literal["sample", "batch"] | None = "sample",
    seed_steps: bool = False,
    device: torch.device | str | int | None = None,
    ddp_kwargs: Mapping[str, Any] | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    timeout: timedelta | float | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    lanes: int | None = None,
) -> Any:
    """Returns its arguments in order, ready for this rank; one argument comes back alone.

    A DataLoader becomes a PreparedLoader. A model is moved to the device and, on several ranks,
    wrapped in DDP. Anything else passes through. All ranks must make the call, and all raise the
    same error if their loaders disagree. docs/python.md describes the options.
    """
    choice(_WHO, "order", order, ("torch", "stateless"))
    choice(_WHO, "rng", rng, ("sample", "batch", None))
    options = Options(
        seed=None if seed is None else seed_of(_WHO, "seed", seed),
        order=order,
        use_seedable_sampler=flag(_WHO, "use_seedable_sampler", use_seedable_sampler),
        split_batches=flag(_WHO, "split_batches", split_batches),
        even_batches=flag(_WHO, "even_batches", even_batches),
        dispatch_batches=flag(_WHO, "dispatch_batches", dispatch_batches),
        slice_fn=slice_fn_for_dispatch,
        rng=rng,
        seed_steps=flag(_WHO, "seed_steps", seed_steps),
        device=choose_device(device),
        lanes=None if lanes is None else integer(_WHO, "lanes", lanes, 1, 2**20),
    )
    if slice_fn_for_dispatch is not None and not (
        dispatch_batches and callable(slice_fn_for_dispatch)
    ):
        raise ValueError(
            "prepare: slice_fn_for_dispatch must be a function, with dispatch_batches=True; got "
            f"{slice_fn_for_dispatch!r} and {dispatch_batches}. Pass both or neither."
        )
    if ddp_kwargs is not None and not isinstance(ddp_kwargs, Mapping):
        raise TypeError(f"prepare: ddp_kwargs must be a dict; got {ddp_kwargs!r}. Pass one.")
    models = [item for item in objects if isinstance(item, torch.nn.Module)]
    if any(isinstance(model, DistributedDataParallel) for model in models):
        raise ValueError("prepare: the model is in DDP already. Prepare the plain model, once.")
    waits = timeout_of(timeout)
    if num_processes is None and process_index is None:
        ranks = join(_WHO, group, options.device, waits)
    else:
        ranks = _explicit_ranks(
            num_processes,
            process_index,
            {
                "a model": bool(models),
                "group": group is not None,
                "dispatch_batches": dispatch_batches,
            },
        )
    # Loaders first: if one is refused, no model has been moved.
    prepared = [
        build_loader(item, options, ranks) if isinstance(item, DataLoader) else item
        for item in objects
    ]
    prepared = [
        prepare_model(item, ranks, options.device, ddp_kwargs or {})
        if isinstance(item, torch.nn.Module)
        else item
        for item in prepared
    ]
    return prepared[0] if len(prepared) == 1 else tuple(prepared)
