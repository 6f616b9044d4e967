"""Reads a DataLoader's settings, and builds the prepared loader that they call for."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from samestep._data.feed import Feed
from samestep._data.indexed import IndexedFeed
from samestep._data.lanes import LaneFeed
from samestep._data.layout import Rules
from samestep._data.loader import PreparedLoader
from samestep._data.options import Options
from samestep._data.samplers import (
    NativeOrder,
    OrderSampler,
    SeedableRandomSampler,
    is_native,
    size_of,
)
from samestep._data.shard import is_plain
from samestep._data.stream import StreamFeed
from samestep._data.user_order import UserOrder, layers_of
from samestep._group import Ranks

_SAME = "Pass the same data and options on every rank."


class _Steering:
    """Stands for a sampler in `loader.sampler`, so that its set_epoch() reaches the loader."""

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
    counts = (getattr(sampler, name, 1) for name in ("num_replicas", "num_processes", "world_size"))
    return (
        isinstance(sampler, DistributedSampler)
        or type(sampler).__name__ in ("BatchSamplerShard", "IterableDatasetShard")
        or any(isinstance(count, int) and count > 1 for count in counts)
    )


def _check_loader(loader: DataLoader[Any], options: Options) -> None:
    if isinstance(loader, PreparedLoader) or getattr(loader, "_is_accelerate_prepared", False):
        raise ValueError(
            "prepare: the loader is prepared already. Prepare the plain DataLoader, once."
        )
    for layer in layers_of(
        loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    ):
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
    if options.lanes is not None and (
        not stream or options.dispatch_batches or options.split_batches
    ):
        raise ValueError(
            f"prepare: lanes={options.lanes} is for an IterableDataset, without dispatch_batches "
            "or "
            f"split_batches; got a {type(loader.dataset).__name__}. Leave lanes out."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        warnings.warn(
            f"prepare: the prepared loader does not call {type(loader).__name__}.__iter__. Move "
            "what "
            "it does to batches into collate_fn.",
            stacklevel=4,
        )


def _own_seed(sampler: Any, loader: DataLoader[Any]) -> tuple[int | None, bool]:
    """The seed that the loader brings, if any, and whether it was given as `data_seed`."""
    layers = list(layers_of(sampler))
    for layer in layers:
        if isinstance(layer, OrderSampler) and layer._explicit_seed:
            return layer.initial_seed % 2**64, True
    for owner in (*layers, loader):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            return generator.initial_seed(), False
    return None, False


def _order_of(
    sampler: Any, loader: DataLoader[Any], options: Options, rules: Rules
) -> NativeOrder | UserOrder:
    if type(sampler) is SequentialSampler and not rules.batched:
        return NativeOrder("_sequential", size_of("prepare", sampler))
    if not is_native(sampler):
        taken_apart = sampler is loader.batch_sampler and not rules.batched
        return UserOrder(sampler, rules.batched, rules.batch_size if taken_apart else None)
    order: NativeOrder = sampler._current_order()
    if isinstance(sampler, SeedableRandomSampler) and options.order != "torch":
        order = sampler._make_order(options.order)
    if order.batched != rules.batched:
        place = "batch_sampler" if order.batched else "sampler"
        raise ValueError(
            f"prepare: a {type(sampler).__name__} is in the wrong place. Pass it as {place}=."
        )
    dataset: Any = loader.dataset
    if hasattr(dataset, "__len__") and order.dataset_size > len(dataset):
        raise ValueError(
            f"prepare: the sampler's indices must lie in the dataset; it draws from "
            f"{order.dataset_size} samples, and the dataset has {len(dataset)}. Make them match."
        )
    return order


def _rules_of(loader: DataLoader[Any], options: Options, ranks: Ranks) -> tuple[Any, Rules]:
    """What yields one item for each position, and the rules for those."""
    batches: Any = loader.batch_sampler
    size: Any = 1 if batches is None else getattr(batches, "batch_size", None)
    if batches is None:
        sampler: Any = loader.sampler
        batched = is_native(sampler) and sampler._order.batched
    elif is_plain(batches):
        sampler, batched = batches.sampler, False
    else:
        sampler, batched = batches, not (options.split_batches and size is not None)
    batched = batched or options.lanes is not None
    if batched and options.slice_fn is not None:
        raise ValueError(
            "prepare: slice_fn_for_dispatch cannot cut a batch sampler's batches. Leave it out."
        )
    drop_last = bool(getattr(batches, "drop_last", False))
    even = options.even_batches and ranks.size > 1
    return sampler, Rules(
        1 if batched else size,
        ranks.size,
        ranks.rank,
        drop_last,
        even,
        options.split_batches,
        batched,
    )


def _agreed_seed(
    ranks: Ranks, options: Options, rules: Rules, sampler: Any, loader: DataLoader[Any]
) -> tuple[int, bool]:
    seed, explicit = (
        (options.seed, True) if options.seed is not None else _own_seed(sampler, loader)
    )
    if seed is None and ranks.group is None and ranks.size > 1:
        raise ValueError(
            f"prepare: with num_processes={ranks.size} ranks cannot ask each other for a seed. "
            "Pass "
            "seed=, the same on all."
        )
    if seed is None:
        seed = (
            sampler.initial_seed % 2**64
            if isinstance(sampler, OrderSampler)
            else torch.initial_seed()
        )
    fields = {
        "seed": seed if explicit else "",
        "_seed": seed,
        "batch_size": loader.batch_size or rules.batch_size,
        "drop_last": rules.drop_last,
        **{
            name: getattr(options, name)
            for name in (
                "even_batches",
                "split_batches",
                "dispatch_batches",
                "rng",
                "lanes",
                "seed_steps",
            )
        },
    }
    return int(ranks.agree("prepare", fields, _SAME)[0]["_seed"]), explicit


def _steer(prepared: PreparedLoader, loader: DataLoader[Any], sampler: Any) -> None:
    """Makes set_epoch() on the prepared loader's samplers, and on one of ours, move its cursor."""
    if is_native(sampler):
        sampler._followers.add(prepared)
    handle = sampler if is_native(sampler) else _Steering(sampler, prepared)
    batches: Any = loader.batch_sampler
    if sampler is batches:
        vars(prepared).update(batch_sampler=handle, sampler=_Steering(loader.sampler, prepared))
    elif batches is None:
        vars(prepared).update(sampler=handle)
    else:
        vars(prepared).update(
            sampler=handle,
            batch_sampler=BatchSampler(handle, batches.batch_size, batches.drop_last),
        )


def build_loader(loader: DataLoader[Any], options: Options, ranks: Ranks) -> PreparedLoader:
    _check_loader(loader, options)
    sampler, rules = _rules_of(loader, options, ranks)
    seed, explicit_seed = _agreed_seed(ranks, options, rules, sampler, loader)
    if type(sampler) is RandomSampler and options.use_seedable_sampler:
        order: Any = options.order
        sampler = SeedableRandomSampler(
            sampler.data_source,
            sampler.replacement,
            sampler._num_samples,
            data_seed=seed,
            order=order,
        )
    layout = rules.layout("prepare")
    feed: Feed
    if options.lanes is not None:
        feed = LaneFeed(loader, options.rng, options.lanes, layout, ranks)
    elif isinstance(loader.dataset, IterableDataset):
        feed = StreamFeed(loader, options.rng)
    else:
        feed = IndexedFeed(loader, _order_of(sampler, loader, options, rules), options.rng)
    epoch = sampler.epoch if is_native(sampler) else 0
    fields = {"epoch": epoch, **feed.identity(seed, epoch)}
    if ranks.group is not None:
        first = (
            "the first indices"
            if isinstance(feed, IndexedFeed)
            else "the stream's first rows or files"
        )
        fields[first] = fields.pop("digest", "")
        if not (options.dispatch_batches and isinstance(feed, StreamFeed)):
            fields[first] += feed.sample(seed, epoch)
        ranks.agree("prepare", fields, f"{_SAME} Seed any shuffle of your own alike.")
    prepared = PreparedLoader(loader, feed, rules, options, ranks, seed, explicit_seed)
    if epoch:
        prepared.set_epoch(epoch)
    _steer(prepared, loader, sampler)
    return prepared
