"""What prepare() refuses before it builds anything."""

import gc
from types import FunctionType, ModuleType
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep._data.batch_sampler_shard import BatchSamplerShard
from samestep._data.indexed.sampler_epoch import layers_of
from samestep._data.loader.feed import Feed
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import Options
from samestep._data.loader.workers import Workers
from samestep._foreign.datasets import is_split_by_node

#: How far an object is searched for a loader: references from it, and objects at each distance.
_MOST_DEPTH, _MOST_OBJECTS = 4, 2000
#: These lead to all of the program, or hold a DataLoader on samestep's own behalf.
_NOT_SEARCHED = type, ModuleType, FunctionType, PreparedLoader, Feed, Workers


def _shards(sampler: Any) -> bool:
    """Tells whether a sampler seems to yield only one rank's share already."""
    counts = (getattr(sampler, name, 1) for name in ("num_replicas", "num_processes", "world_size"))
    counts_ranks = any(isinstance(count, int) and count > 1 for count in counts)
    return counts_ranks or isinstance(sampler, (data.DistributedSampler, BatchSamplerShard))


def check_loader(loader: DataLoader[Any], options: Options) -> None:
    """Refuses a loader whose samples would be lost, or whose order could not be reproduced."""
    if isinstance(loader, PreparedLoader) or getattr(loader, "_is_accelerate_prepared", False):
        raise ValueError(
            "prepare: the loader is prepared already. Prepare the plain DataLoader, once."
        )
    if not {"dataset", "sampler", "batch_sampler", "collate_fn"} <= set(dir(loader)):
        raise TypeError(
            f"prepare: the {type(loader).__name__} has not called DataLoader's constructor, so its "
            "settings cannot be read. Call super().__init__() in it, or pass a plain DataLoader."
        )
    outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for layer in layers_of(outermost):
        if _shards(layer):
            raise ValueError(
                f"prepare: the loader's {type(layer).__name__} shards already, so samples would be "
                "lost. Remove it and pass shuffle=True."
            )
    stream = isinstance(loader.dataset, IterableDataset)
    if stream and is_split_by_node(loader.dataset):
        raise ValueError(
            "prepare: the stream is split by node already, so rows would be lost. Remove "
            "split_dataset_by_node, and pass lanes=."
        )
    if not getattr(loader, "in_order", True):
        raise ValueError(
            "prepare: in_order=False makes the order depend on timing. Leave in_order on."
        )
    if options["lanes"] and (not stream or options["dispatch_batches"] or options["split_batches"]):
        raise ValueError(
            f"prepare: lanes={options['lanes']} is for an IterableDataset, without "
            f"dispatch_batches or split_batches; got a {type(loader.dataset).__name__}. "
            "Leave lanes out."
        )
    # A subclass's constructor does no harm, since its settings are read from the finished loader.
    kind = type(loader)
    for name in ("__iter__", "_get_iterator", "__len__") if options["check"] else ():
        # torchdata's overrides only keep a state, which the prepared loader does itself.
        method = getattr(kind, name)
        from_torchdata = getattr(method, "__module__", "").startswith("torchdata.")
        if method is not getattr(DataLoader, name) and not from_torchdata:
            raise ValueError(
                f"prepare: a prepared loader does not call {kind.__name__}.{name}, so its batches "
                "may differ from that loader's. Move what it does into the dataset, the sampler or "
                "collate_fn, or accept this with check=False."
            )


def check_passed_through(item: Any) -> None:
    """Refuses an object that would pass through but holds a DataLoader, as a prefetcher does."""
    # A scheduler may know the loader only to ask for its length.
    level = [] if hasattr(item, "optimizer") else [item]
    # The collector knows the references of iterators and generators too, which have no attributes.
    for _ in range(_MOST_DEPTH + 1):
        inside = [value for value in level if not issubclass(type(value), _NOT_SEARCHED)]
        if any(issubclass(type(value), (DataLoader, _BaseDataLoaderIter)) for value in inside):
            raise TypeError(
                f"prepare: the {type(item).__name__} holds a DataLoader but is none, so it cannot "
                "be sharded or resumed: every rank would get every sample. Prepare the DataLoader "
                "first, and wrap the result."
            )
        level = list(filter(gc.is_tracked, gc.get_referents(*inside)))[:_MOST_OBJECTS]
