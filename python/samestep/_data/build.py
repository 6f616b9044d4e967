"""Reads a DataLoader's settings, and builds the prepared loader that they call for."""

import uuid
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from samestep._base.checks import signed, size_of
from samestep._data.batch_sampler_shard import is_plain
from samestep._data.indexed.feed import IndexedFeed
from samestep._data.indexed.orders import ComputedOrder, Order
from samestep._data.indexed.sampler_epoch import layers_of
from samestep._data.indexed.user_order import UserOrder
from samestep._data.loader.feed import Feed
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import Options
from samestep._data.order_samplers import (
    NativeOrder,
    OrderSampler,
    SeedableRandomSampler,
    WeightedSampler,
    is_native,
)
from samestep._data.refusals import check_loader
from samestep._data.sampler_proxies import attach_samplers
from samestep._data.streams.lanes import LaneFeed
from samestep._data.streams.stream import StreamFeed
from samestep._distributed.group import Group
from samestep._distributed.signals import Gate
from samestep._native import ops
from samestep._order.layout import Rules
from samestep._order.progress import Progress

#: The options that ranks must share besides the rules for sharding.
_AGREED = ("dispatch_batches", "rng", "seed_steps", "check", "on_error")
#: The generators that have given a loader its seed. They are kept so that no other takes their id.
_seeders: dict[int, torch.Generator] = {}


def _generator_of(sampler: Any, loader: DataLoader[Any]) -> torch.Generator | None:
    """Returns the generator that a stock loader would shuffle with, if it was given one."""
    found = (getattr(owner, "generator", None) for owner in (*layers_of(sampler), loader))
    return next((one for one in found if isinstance(one, torch.Generator)), None)


def _order_of(
    sampler: Any, loader: DataLoader[Any], options: Options, rules: Rules, kernels: FetchKernels
) -> Order:
    """Returns the order of a map-style loader: one in C++ if possible, else the sampler's own."""
    if type(sampler) is data.SequentialSampler and not rules.batched:
        return ComputedOrder(NativeOrder("_sequential", size_of("prepare", sampler)))
    if not is_native(sampler):
        taken_apart = sampler is loader.batch_sampler and not rules.batched
        split_size = rules.batch_size if taken_apart else None
        return UserOrder(
            sampler, (rules.batched, split_size, rules.batch_size * rules.ranks), kernels
        )
    order: NativeOrder = sampler._current_order()
    asked = options["order"]
    if isinstance(sampler, SeedableRandomSampler) and asked not in ("torch", sampler.order):
        order = sampler._make_order(asked)
    if order.batched != rules.batched:
        keyword = "batch_sampler" if order.batched else "sampler"
        raise ValueError(f"prepare: a {type(sampler).__name__} must be passed as {keyword}=.")
    dataset: Any = loader.dataset
    if hasattr(dataset, "__len__") and order.dataset_size > len(dataset):
        raise ValueError(
            f"prepare: the sampler's indices must lie in the dataset; it draws from "
            f"{order.dataset_size} samples, and the dataset has {len(dataset)}. Make them match."
        )
    reweighted = sampler._current_order if isinstance(sampler, WeightedSampler) else None
    return ComputedOrder(order, reweighted)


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
        sampler, batched = batches, not (options["split_batches"] and size is not None)
    if batched and options["slice_fn_for_dispatch"] is not None:
        raise ValueError(
            "prepare: slice_fn_for_dispatch cannot cut a batch sampler's batches. Leave it out."
        )
    if options["on_error"] == "skip" and (batched or isinstance(loader.dataset, IterableDataset)):
        raise ValueError(
            "prepare: on_error='skip' needs a map-style dataset and batches of one size. A stream "
            "that has raised cannot go on, and another sample could break a batch sampler's "
            "budget. Catch the error in the dataset."
        )
    drop_last = bool(getattr(batches, "drop_last", False))
    flags = drop_last, options["even_batches"], options["split_batches"]
    size = 1 if batched else size
    return sampler, Rules(size, group.size, group.rank, *flags, batched, options["lanes"] or 0)


def _agreed_seed(
    group: Group, options: Options, rules: Rules, sampler: Any, loader: DataLoader[Any]
) -> tuple[int, bool]:
    """Returns the seed that all ranks use, and whether the caller chose it. Collective."""
    ours = (layer for layer in layers_of(sampler) if isinstance(layer, OrderSampler))
    data_seed = next((layer.initial_seed for layer in ours if layer._explicit_seed), None)
    seed = data_seed if options["seed"] is None else options["seed"]
    explicit = seed is not None
    if not explicit and (generator := _generator_of(sampler, loader)) is not None:
        seed = generator.initial_seed()
    if seed is None and group.simulated:
        raise ValueError(
            f"prepare: with num_processes={group.size} ranks cannot ask each other for a seed. "
            "Pass seed=, the same on all."
        )
    if seed is None:
        seed = sampler.initial_seed if isinstance(sampler, OrderSampler) else torch.initial_seed()
    others = {key: str(options.get(key)) for key in _AGREED}
    return ops._agree_on_options(rules, group.name, signed(seed), explicit, others), explicit


def _shuffler(sampler: Any, loader: DataLoader[Any], group: Group) -> str:
    """Says whose seed a loader without one of its own uses; see csrc/order/implicit_seed.h.

    Two stock loaders that share a generator shuffle differently, and so must prepared ones. With a
    generator each, equal seeds are the caller's own doing.
    """
    if (generator := _generator_of(sampler, loader)) is None:
        return f"{group.rank}/{group.size}"
    _seeders[id(generator)] = generator
    return f"{group.rank}/{group.size} {id(generator)}"


def assemble(
    loader: DataLoader[Any],
    options: Options,
    ranks: tuple[int, int, str],
    seed: int,
    explicit_seed: bool,
    token: str,
    portable: bool = False,
) -> PreparedLoader:
    """Returns the prepared loader, once the ranks have agreed. It does not communicate.

    A pickled loader holds these arguments, so they must stay as they are. `ranks` is a group's
    plain form, and `portable` tells whose kernels compute the samples.
    """
    group = Group.from_plain(*ranks)
    sampler, rules = _rules_of(loader, options, group)
    if type(sampler) is data.RandomSampler and options["use_seedable_sampler"]:
        arguments = sampler.data_source, sampler.replacement, sampler._num_samples
        sampler = SeedableRandomSampler(*arguments, data_seed=seed, order=options["order"])
    # The ranks compare what they read, unless rank 0 alone reads.
    compares = group.name and token and options["check"] and not options["dispatch_batches"]
    comparison = ops._digest_comparison(group.name, token) if compares else None
    kernels = FetchKernels(portable)
    feed: Feed
    if options["lanes"] is not None:
        feed = LaneFeed(loader, options, options["lanes"], group, kernels)
    elif isinstance(loader.dataset, IterableDataset):
        feed = StreamFeed(loader, options, comparison, kernels)
    else:
        order = _order_of(sampler, loader, options, rules, kernels)
        readers = 1 if options["dispatch_batches"] else group.size
        feed = IndexedFeed(loader, order, options, comparison, readers, kernels)
    progress = Progress(feed.order, seed, explicit_seed)
    progress.handle.set_portable(portable)
    remake = assemble, (loader, options, ranks, seed, explicit_seed, f"{token}'", portable)
    gate = Gate(group.process_group, token)
    prepared = PreparedLoader(loader, feed, rules, options, group, progress, gate, remake)
    if epoch := sampler.epoch if is_native(sampler) else 0:
        prepared.set_epoch(epoch)
    attach_samplers(prepared, loader, sampler)
    return prepared


def build_loader(
    loader: DataLoader[Any], options: Options, group: Group, portable: bool
) -> PreparedLoader:
    """Returns the prepared form of `loader`, which is itself left as it was. Collective.

    `portable` tells whether the portable kernels compute its samples, or torch's.
    """
    check_loader(loader, options)
    sampler, rules = _rules_of(loader, options, group)
    seed, explicit_seed = _agreed_seed(group, options, rules, sampler, loader)
    # The token names this loader in the group's store, which may outlive a restart of the job.
    token = group.agree("prepare", {}, "", uuid.uuid4().hex)[0]
    prepared = assemble(loader, options, group.plain(), seed, explicit_seed, token, portable)
    progress, feed, epoch = prepared._progress, prepared._feed, prepared.epoch
    # A shuffled loader without a seed must not shuffle as an earlier one does. To ask whether it
    # shuffles reads an epoch from a sampler of the caller's own, so its faults are raised
    # here and not in the training loop.
    if not explicit_seed and any(group.gather(feed.shuffles(seed, epoch))):
        size = feed.identity(seed, epoch)[0]
        progress.handle.settle_seed(group.name, _shuffler(sampler, loader, group), size)
    seed, state = progress.handle.seed(), prepared._state_json()
    if group.process_group is not None:
        # Do not compare the first rows of a dispatched stream: only rank 0 may be able to read it.
        unread = options["dispatch_batches"] and isinstance(feed, StreamFeed)
        with group.failing_together("prepare"):
            first = "" if unread else feed.sample(seed, epoch)
        ops._agree_on_order(group.name, state, first)
    if options["check"]:
        own, refusal = feed.probe(group, seed, epoch, options["dispatch_batches"])
        samples = ops._agree_on_samples(group.name, own, refusal)
        # All ranks use rank 0's digests, so that they have one state and accept the same ones.
        progress.handle.set_sample_digests("" if feed.data else samples)
    return prepared
