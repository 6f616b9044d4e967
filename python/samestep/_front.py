"""prepare() and LightningStrategy(), which hand each object to what prepares its kind."""

import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, TypedDict, TypeVar, overload

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from samestep._checks import integer, optional
from samestep._frameworks.trainer import adapt_trainer
from samestep._group import Group, join, timeout_of
from samestep._loader.loader import PreparedLoader
from samestep._loader.options import Options
from samestep._model import prepare_model
from samestep._prepare.build import build_loader
from samestep._prepare.loaders import LoaderMaker, checked_options
from samestep._prepare.refusals import check_passed_through
from samestep._reduce.model import checked_combine
from samestep._samplers.samplers import OrderName

_WHO = "prepare"
_Loader = DataLoader[Any]
#: Objects that pass through unchanged, such as an optimizer and a scheduler.
_A = TypeVar("_A")
_B = TypeVar("_B")
_Combine = Mapping[str, Literal["sum", "mean", "first"]]


class _Keywords(TypedDict, total=False):
    """The options of prepare(), for its overloads. A test keeps them equal to its signature."""

    seed: int | None
    order: OrderName
    use_seedable_sampler: bool
    split_batches: bool
    even_batches: bool
    dispatch_batches: bool
    slice_fn_for_dispatch: Callable[..., Any] | None
    rng: Literal["sample", "batch"] | None
    seed_steps: bool
    device: torch.device | str | int | None
    ddp_kwargs: Mapping[str, Any] | None
    group: torch.distributed.ProcessGroup | DeviceMesh | None
    timeout: timedelta | float | None
    num_processes: int | None
    process_index: int | None
    lanes: int | None
    check: bool
    global_batch_size: int | None
    on_error: Literal["raise", "skip"]
    max_skipped: float
    combine: _Combine | None


def _simulated_group(size: Any, rank: Any, conflicts: dict[str, Any]) -> Group:
    """Returns the group that `num_processes` and `process_index` describe, which cannot talk.

    `conflicts` has, by name, the arguments that need communication and so must not be given.
    """
    if size is None or (rank is None and size != 1):
        raise ValueError(
            f"prepare: num_processes and process_index go together; got {size} and {rank}. "
            "Pass both or neither."
        )
    for name, present in conflicts.items():
        if present:
            raise ValueError(
                f"prepare: num_processes and process_index mean no communication, which {name} "
                "needs. Leave them out, or prepare the loader alone."
            )
    size = integer(_WHO, "num_processes", size, 1, 2**20)
    return Group(integer(_WHO, "process_index", 0 if rank is None else rank, 0, size - 1), size)


def _is_trainer(item: Any) -> bool:
    """Tells a transformers Trainer without importing transformers."""
    return isinstance(item, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def _prepare_trainer(
    objects: tuple[Any, ...],
    size: int | None,
    combine: Any,
    options: Options,
    theirs: dict[str, Any],
) -> Any:
    """`theirs` has the options that a Trainer decides on itself, which must be None."""
    if len(objects) != 1 or not _is_trainer(objects[0]):
        raise TypeError(
            "prepare: a transformers Trainer comes alone, and global_batch_size and combine are "
            f"for one; got {[type(item).__name__ for item in objects]}. For a loader, call its "
            "steps(); for Lightning, use LightningStrategy."
        )
    for name in (name for name, value in theirs.items() if value is not None):
        raise ValueError(f"prepare: a Trainer decides on {name} itself. Set it in its arguments.")
    size = optional(_WHO, "global_batch_size", size)
    return adapt_trainer(objects[0], size, LoaderMaker(options), checked_combine(_WHO, combine))


# Python's types cannot map each argument to its result, so the usual calls are listed. Any other
# call with several objects gives a tuple of unknown items.
@overload
def prepare(loader: _Loader, /, **options: Unpack[_Keywords]) -> PreparedLoader: ...
@overload
def prepare(model: Module, /, **options: Unpack[_Keywords]) -> Module: ...
@overload
def prepare(other: _A, /, **options: Unpack[_Keywords]) -> _A: ...
@overload
def prepare(*loaders: _Loader, **options: Unpack[_Keywords]) -> tuple[PreparedLoader, ...]: ...
@overload
def prepare(
    model: Module, loader: _Loader, /, **options: Unpack[_Keywords]
) -> tuple[Module, PreparedLoader]: ...
@overload
def prepare(
    model: Module, train: _Loader, test: _Loader, /, **options: Unpack[_Keywords]
) -> tuple[Module, PreparedLoader, PreparedLoader]: ...
@overload
def prepare(
    model: Module, optimizer: _A, loader: _Loader, /, **options: Unpack[_Keywords]
) -> tuple[Module, _A, PreparedLoader]: ...
@overload
def prepare(
    model: Module, optimizer: _A, train: _Loader, test: _Loader, /, **options: Unpack[_Keywords]
) -> tuple[Module, _A, PreparedLoader, PreparedLoader]: ...
@overload
def prepare(
    model: Module, optimizer: _A, loader: _Loader, scheduler: _B, /, **options: Unpack[_Keywords]
) -> tuple[Module, _A, PreparedLoader, _B]: ...
@overload
def prepare(*objects: Any, **options: Unpack[_Keywords]) -> tuple[Any, ...]: ...
def prepare(
    *objects: Any,
    seed: int | None = None,
    order: OrderName = "torch",
    use_seedable_sampler: bool = True,
    split_batches: bool = False,
    even_batches: bool = True,
    dispatch_batches: bool = False,
    slice_fn_for_dispatch: Callable[..., Any] | None = None,
    rng: Literal["sample", "batch"] | None = "sample",
    seed_steps: bool = False,
    device: torch.device | str | int | None = None,
    ddp_kwargs: Mapping[str, Any] | None = None,
    group: torch.distributed.ProcessGroup | DeviceMesh | None = None,
    timeout: timedelta | float | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    lanes: int | None = None,
    check: bool = True,
    global_batch_size: int | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: float = 0.05,
    combine: _Combine | None = None,
) -> Any:
    """Makes loaders and models ready for this rank. Collective.

    A DataLoader becomes a `PreparedLoader` with all its settings, and is itself left as it was. A
    model is moved to the device and, on several ranks, wrapped in DDP with its `state_dict()` names
    unchanged. A transformers Trainer is changed in place, to give the same weights on any number
    of ranks. Anything else passes through. Under torchrun, srun or mpirun, this starts the process
    group if there is none.

    Args:
        *objects: Loaders, models and anything else. Leave out a model that is meant for a
            `GradientReducer`.
        seed: Seeds the order and every key; it counts modulo 2^64. The default is the sampler's
            `data_seed`, else rank 0's seed of the sampler's or loader's `generator`, else rank 0's
            `torch.initial_seed()`; a further shuffled loader of the same size gets a seed derived
            from that. A loader with a `seed` or `data_seed` refuses a state that has
            another seed; any other loader takes the state's.
        order: The shuffle behind `shuffle=True`. "torch" equals `torch.randperm` under seed +
            epoch. "stateless" needs no memory, and reaches any position at once. So does "block",
            which also keeps reads local.
        use_seedable_sampler: Whether a plain RandomSampler is replaced by a
            `SeedableRandomSampler`. If not, it is treated like a sampler of your own: it is read
            once an epoch, under keyed generators, and its indices are held in memory.
        split_batches: Whether `batch_size` is for all ranks together rather than each. The number
            of ranks must then divide it, and `steps()` is refused.
        even_batches: Whether plain iteration pads a short last step from the order's start, so that
            all ranks get equally many batches. One rank pads nothing, and `drop_last` drops that
            step instead.
        dispatch_batches: Whether rank 0 alone reads, and sends each rank its part. Taking a batch
            is then collective.
        slice_fn_for_dispatch: With `dispatch_batches`, makes rank 0 collate each step as one batch,
            which `fn(batch, slice, process_index=, num_processes=)` then cuts.
        rng: When fetching seeds the global generators of torch's CPU, NumPy and `random` from a
            key. "sample" does so for each `__getitem__` and `collate_fn` call. "batch" does so once
            a batch, and allows `__getitems__`. None never does, which is faster for cheap samples
            without augmentation.
        seed_steps: Whether your own generators are seeded as each batch or step is handed out, so
            that dropout follows from the position. In plain iteration each rank gets another key.
        device: Where models and batches go. The default is this rank's GPU if there is one, else
            the CPU.
        ddp_kwargs: Keyword arguments for DistributedDataParallel.
        group: The process group or device mesh to shard over; all ranks by default. Pass the
            data-parallel one, and tensor-parallel ranks get equal batches.
        timeout: How long to wait for a peer, in seconds or as a timedelta; 10 minutes by default.
            It applies only if this call starts the process group.
        num_processes: Shards for so many ranks without any communication. It is for loaders only,
            excludes `group` and `dispatch_batches`, and above 1 needs a seed.
        process_index: This rank's number, from 0 to `num_processes` - 1. The two go together.
        lanes: Splits an IterableDataset's files into so many fixed streams that supply batches in
            turn, so that each rank reads only its own files. The dataset needs `num_shards` and
            `shard(num_shards, index)`. The number of ranks must divide `lanes`, and taking a batch
            is collective.
        check: Whether to refuse data that is not reproducible. Four samples are fetched twice, and
            ranks and states compare them. A stream keeps a running digest of its rows. For a
            Trainer, it is also the `check` of its `GradientReducer`.
        global_batch_size: The samples in an optimizer step of a transformers Trainer, over all
            ranks. It replaces gradient accumulation. The default is the one that the Trainer's
            arguments imply, or after a resume the checkpoint's. The Trainer must be the only
            object, and the options about loading apply to its training data.
        on_error: With "skip", a sample whose fetch raises twice is replaced by another of the
            epoch, which its key chooses, and a warning names the index and the cause. It needs a
            map-style dataset, and no batch sampler other than a plain BatchSampler.
        max_skipped: The share of an epoch's samples that may be skipped, from 0 to 1. Past it, the
            loader raises RuntimeError.
        combine: For a Trainer, as for `GradientReducer`.

    Returns:
        The prepared objects as a tuple, in the sequence given. A single object comes back alone.

    Raises:
        ValueError: If an option is out of range or contradicts another, if a loader is sharded or
            prepared already, or if a model is in DDP already. Also, on every rank, if the ranks
            disagree on seed, size, batch size, options or the first indices, and for what `check`
            finds.
        TypeError: If an option has the wrong type, or a dataset or sampler lacks what the options
            need.

    Example:
        >>> plain = DataLoader(range(8), batch_size=2, shuffle=True)
        >>> model, loader = samestep.prepare(torch.nn.Linear(2, 1), plain, seed=0)
        >>> len(loader)
        4
        >>> sorted(torch.cat(list(loader)).tolist())
        [0, 1, 2, 3, 4, 5, 6, 7]
    """
    options = checked_options(
        _WHO,
        seed=seed,
        order=order,
        use_seedable_sampler=use_seedable_sampler,
        split_batches=split_batches,
        even_batches=even_batches,
        dispatch_batches=dispatch_batches,
        slice_fn_for_dispatch=slice_fn_for_dispatch,
        rng=rng,
        seed_steps=seed_steps,
        device=device,
        lanes=lanes,
        check=check,
        on_error=on_error,
        max_skipped=max_skipped,
    )
    if global_batch_size is not None or combine is not None or any(map(_is_trainer, objects)):
        theirs = {
            "device": device,
            "ddp_kwargs": ddp_kwargs,
            "group": group,
            "timeout": timeout,
            "num_processes": num_processes,
            "process_index": process_index,
        }
        return _prepare_trainer(objects, global_batch_size, combine, options, theirs)
    if ddp_kwargs is not None and not isinstance(ddp_kwargs, Mapping):
        raise TypeError(f"prepare: ddp_kwargs must be a dict; got {ddp_kwargs!r}. Pass one.")
    models = [item for item in objects if isinstance(item, Module)]
    if any(isinstance(model, DistributedDataParallel) for model in models):
        raise ValueError("prepare: the model is in DDP already. Prepare the plain model, once.")
    for item in objects:
        if options.check and not isinstance(item, (DataLoader, Module)):
            check_passed_through(item)
    waits = timeout_of(timeout)
    if num_processes is None and process_index is None:
        joined = join(_WHO, group, options.device, waits)
    else:
        conflicts = {"a model": models, "group": group, "dispatch_batches": dispatch_batches}
        joined = _simulated_group(num_processes, process_index, conflicts)
    # Loaders come first, so that no model has been moved if one of them is refused.
    out = [build_loader(x, options, joined) if isinstance(x, DataLoader) else x for x in objects]
    device, for_ddp = options.device, ddp_kwargs or {}
    out = [prepare_model(x, joined, device, for_ddp) if isinstance(x, Module) else x for x in out]
    return out[0] if len(out) == 1 else tuple(out)


def LightningStrategy(
    global_batch_size: int,
    *,
    seed: int | None = None,
    order: OrderName = "torch",
    rng: Literal["sample", "batch"] | None = "sample",
    lanes: int | None = None,
    dispatch_batches: bool = False,
    check: bool = True,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: float = 0.05,
    combine: _Combine | None = None,
    **options: Any,
) -> Any:
    """Makes a strategy with which Lightning gives the same weights on any number of ranks.

    It shards the plain DataLoaders that the Trainer gets, trains with a `GradientReducer` in place
    of DDP, and keeps the loader's state in Lightning's checkpoints. Lightning's counts of training
    batches, such as `val_check_interval`, then count optimizer steps. This call imports Lightning.

    Args:
        global_batch_size: The samples in an optimizer step, over all ranks; a multiple of the
            loader's `batch_size`. It replaces `accumulate_grad_batches`.
        seed: Seeds the order and every key. The default is a checkpoint's, else rank 0's
            `torch.initial_seed()` as the run starts.
        order: As for `prepare`.
        rng: As for `prepare`.
        lanes: As for `prepare`.
        dispatch_batches: As for `prepare`.
        check: As for `prepare`.
        on_error: As for `prepare`.
        max_skipped: As for `prepare`.
        combine: As for `GradientReducer`.
        **options: For Lightning's DDPStrategy, such as `timeout` or `process_group_backend`.

    Returns:
        The strategy, for `lightning.Trainer(strategy=...)`.

    Raises:
        ValueError: If an option is out of range. `fit` raises it too, before the first step, for
            what cannot keep the promise, such as manual optimization.
        TypeError: If an option has the wrong type.
        ImportError: If Lightning is not installed.

    Example:
        >>> import lightning  # doctest: +SKIP
        >>> trainer = lightning.Trainer(strategy=samestep.LightningStrategy(256))  # doctest: +SKIP
    """
    who = "LightningStrategy"
    size = integer(who, "global_batch_size", global_batch_size, 1)
    loading = checked_options(
        who,
        seed=seed,
        order=order,
        rng=rng,
        lanes=lanes,
        dispatch_batches=dispatch_batches,
        check=check,
        on_error=on_error,
        max_skipped=max_skipped,
        device="cpu",
    )
    from samestep._frameworks.lightning_strategy import Strategy

    return Strategy(size, LoaderMaker(loading), checked_combine(who, combine), **options)
