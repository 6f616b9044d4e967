"""Reads a DataLoader's settings, and builds the prepared loader that they call for."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from samestep._checks import signed, size_of
from samestep._group import Group
from samestep._loader.feed import Feed
from samestep._loader.indexed import IndexedFeed
from samestep._loader.loader import PreparedLoader
from samestep._loader.options import Options
from samestep._loader.progress import Progress
from samestep._loader.user_order import UserOrder, layers_of
from samestep._native import ops
from samestep._samplers.layout import Rules
from samestep._samplers.samplers import NativeOrder, OrderSampler, SeedableRandomSampler, is_native
from samestep._samplers.shard import is_plain
from samestep._streams.lanes import LaneFeed
from samestep._streams.stream import StreamFeed


class _Steering:
    """Stands in for a sampler on a prepared loader, so that its set_epoch() moves the cursor.

    Training loops often call `loader.sampler.set_epoch(epoch)`. The prepared loader takes its epoch
    from the cursor, so that call would have no effect on the sampler itself. Everything else goes
    to the sampler, even isinstance() and pickling. The loader is held weakly, to avoid a reference
    cycle that would keep its workers alive.
    """

    def __init__(self, sampler: Any, loader: PreparedLoader) -> None:
        vars(self).update(_sampler=sampler, _loader=weakref.ref(loader))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_sampler"], name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sampler.__reduce_ex__(protocol)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        if (loader := self._loader()) is not None:
            loader.set_epoch(epoch)


def _shards(sampler: Any) -> bool:
    """Tells whether a sampler seems to yield only one rank's share already."""
    counts = (getattr(sampler, name, 1) for name in ("num_replicas", "num_processes", "world_size"))
    return (
        isinstance(sampler, data.DistributedSampler)
        or type(sampler).__name__ in ("BatchSamplerShard", "IterableDatasetShard")
        or any(isinstance(count, int) and count > 1 for count in counts)
    )


def _check_loader(loader: DataLoader[Any], options: Options) -> None:
    """Refuses a loader whose samples would be lost, or whose order could not be reproduced."""
    if isinstance(loader, PreparedLoader) or getattr(loader, "_is_accelerate_prepared", False):
        raise ValueError(
            "prepare: the loader is prepared already. Prepare the plain DataLoader, once."
        )
    outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for layer in layers_of(outermost):
        if _shards(layer):
            raise ValueError(
                f"prepare: the loader's {type(layer).__name__} shards already, so samples would be "
                "lost. Remove it and pass shuffle=True."
            )
    stream = isinstance(loader.dataset, IterableDataset)
    if stream and getattr(loader.dataset, "_distributed", None) is not None:
        raise ValueError(
            "prepare: the stream is split by node already, so rows would be lost. Remove "
            "split_dataset_by_node, and pass lanes=."
        )
    if not getattr(loader, "in_order", True):
        raise ValueError(
            "prepare: in_order=False makes the order depend on timing. Leave in_order on."
        )
    if options.lanes and (not stream or options.dispatch_batches or options.split_batches):
        raise ValueError(
            f"prepare: lanes={options.lanes} is for an IterableDataset, without dispatch_batches "
            f"or split_batches; got a {type(loader.dataset).__name__}. Leave lanes out."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        warnings.warn(
            f"prepare: the prepared loader does not call {type(loader).__name__}.__iter__. Move "
            "what it does to batches into collate_fn.",
            stacklevel=4,
        )


def _own_seed(sampler: Any, loader: DataLoader[Any]) -> tuple[int | None, bool]:
    """Returns the seed that the loader brings, if any, and whether it was given as `data_seed`."""
    layers = list(layers_of(sampler))
    for layer in layers:
        if isinstance(layer, OrderSampler) and layer._explicit_seed:
            return layer.initial_seed, True
    for owner in (*layers, loader):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            return generator.initial_seed(), False
    return None, False


def _order_of(
    sampler: Any, loader: DataLoader[Any], options: Options, rules: Rules
) -> NativeOrder | UserOrder:
    """Returns the order of a map-style loader: one in C++ if possible, else the sampler's own."""
    if type(sampler) is data.SequentialSampler and not rules.batched:
        return NativeOrder("_sequential", size_of("prepare", sampler))
    if not is_native(sampler):
        taken_apart = sampler is loader.batch_sampler and not rules.batched
        return UserOrder(sampler, rules.batched, rules.batch_size if taken_apart else None)
    order: NativeOrder = sampler._current_order()
    if isinstance(sampler, SeedableRandomSampler) and options.order not in ("torch", sampler.order):
        order = sampler._make_order(options.order)
    if order.batched != rules.batched:
        keyword = "batch_sampler" if order.batched else "sampler"
        raise ValueError(f"prepare: a {type(sampler).__name__} must be passed as {keyword}=.")
    dataset: Any = loader.dataset
    if hasattr(dataset, "__len__") and order.dataset_size > len(dataset):
        raise ValueError(
            f"prepare: the sampler's indices must lie in the dataset; it draws from "
            f"{order.dataset_size} samples, and the dataset has {len(dataset)}. Make them match."
        )
    return order


def _rules_of(loader: DataLoader[Any], options: Options, group: Group) -> tuple[Any, Rules]:
    """Returns the sampler that yields one item for each position, and the rules for sharding.

    A plain BatchSampler is replaced by the sampler inside it, so that positions count samples. The
    batches of any other batch sampler stay whole, unless `split_batches` divides them.
    """
    batches: Any = loader.batch_sampler
    size: Any = 1 if batches is None else getattr(batches, "batch_size", None)
    if batches is None:
        sampler: Any = loader.sampler
        batched = is_native(sampler) and sampler._order.batched
    elif is_plain(batches):
        sampler, batched = batches.sampler, False
    else:
        sampler, batched = batches, not (options.split_batches and size is not None)
    if batched and options.slice_fn is not None:
        raise ValueError(
            "prepare: slice_fn_for_dispatch cannot cut a batch sampler's batches. Leave it out."
        )
    flags = bool(getattr(batches, "drop_last", False)), options.even_batches, options.split_batches
    size = 1 if batched else size
    return sampler, Rules(size, group.size, group.rank, *flags, batched, options.lanes or 0)


def _agreed_seed(
    group: Group, options: Options, rules: Rules, sampler: Any, loader: DataLoader[Any]
) -> tuple[int, bool]:
    """Returns the seed that all ranks use, and whether the caller chose it. Collective."""
    seed, explicit = _own_seed(sampler, loader) if options.seed is None else (options.seed, True)
    if seed is None and group.simulated:
        raise ValueError(
            f"prepare: with num_processes={group.size} ranks cannot ask each other for a seed. "
            "Pass seed=, the same on all."
        )
    if seed is None:
        seed = sampler.initial_seed if isinstance(sampler, OrderSampler) else torch.initial_seed()
    others = {key: str(getattr(options, key)) for key in ("dispatch_batches", "rng", "seed_steps")}
    return rules.handle().agree(group.name, signed(seed), explicit, others), explicit


def _steer(prepared: PreparedLoader, loader: DataLoader[Any], sampler: Any) -> None:
    """Makes set_epoch() on the prepared loader's samplers move its cursor.

    One of samestep's samplers tells the loader itself; any other gets a stand-in. The attributes
    are set through vars(), because a DataLoader refuses to have its samplers assigned.
    """
    if is_native(sampler):
        sampler._followers.add(prepared)
    handle = sampler if is_native(sampler) else _Steering(sampler, prepared)
    batches: Any = loader.batch_sampler
    if sampler is batches:
        vars(prepared).update(batch_sampler=handle, sampler=_Steering(loader.sampler, prepared))
    elif batches is None:
        vars(prepared).update(sampler=handle)
    else:
        steered = data.BatchSampler(handle, batches.batch_size, batches.drop_last)
        vars(prepared).update(sampler=handle, batch_sampler=steered)


def build_loader(loader: DataLoader[Any], options: Options, group: Group) -> PreparedLoader:
    """Returns the prepared form of `loader`, which is itself left as it was. Collective."""
    _check_loader(loader, options)
    sampler, rules = _rules_of(loader, options, group)
    seed, explicit_seed = _agreed_seed(group, options, rules, sampler, loader)
    if type(sampler) is data.RandomSampler and options.use_seedable_sampler:
        arguments = sampler.data_source, sampler.replacement, sampler._num_samples
        sampler = SeedableRandomSampler(*arguments, data_seed=seed, order=options.order)
    feed: Feed
    if options.lanes is not None:
        feed = LaneFeed(loader, options.rng, options.lanes, group)
    elif isinstance(loader.dataset, IterableDataset):
        feed = StreamFeed(loader, options.rng)
    else:
        feed = IndexedFeed(loader, _order_of(sampler, loader, options, rules), options.rng)
    progress = Progress(feed.order, seed, explicit_seed)
    prepared = PreparedLoader(loader, feed, rules, options, group, progress)
    if epoch := sampler.epoch if is_native(sampler) else 0:
        prepared.set_epoch(epoch)
    # Take the state even on one rank, where nothing is compared. That reads an epoch from a sampler
    # of the caller's own, so its faults are raised by prepare() and not in the training loop.
    state = prepared._state_json()
    if group.process_group is not None:
        # Do not compare the first rows of a dispatched stream: only rank 0 may be able to read it.
        unread = options.dispatch_batches and isinstance(feed, StreamFeed)
        ops._agree_on_order(group.name, state, "" if unread else feed.sample(seed, epoch))
    _steer(prepared, loader, sampler)
    return prepared
