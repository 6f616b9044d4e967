"""A prepared loader's `sampler` and `batch_sampler`, which must agree with what it hands out."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from samestep._data.indexed.feed import IndexedFeed
from samestep._data.loader.feed import Leg
from samestep._data.loader.loader import PreparedLoader
from samestep._data.order_samplers import is_native


class _SamplerProxy:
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


class _BatchSamplerProxy(_SamplerProxy):
    """Stands in for the batch sampler, and yields this rank's batches of the loader's epoch."""

    def __init__(self, sampler: Any, loader: PreparedLoader) -> None:
        super().__init__(sampler, loader)
        # These are held instead of the loader, so that this can outlive it without a cycle.
        vars(self).update(_parts=(loader._feed, loader._progress, loader._layout))

    def __iter__(self) -> Iterator[Any]:
        feed, progress, layout = self._parts
        seed, epoch = progress.handle.seed(), progress.handle.next()[0]
        yield from feed.own_batches(Leg(seed, epoch, 0, layout, False))

    def __len__(self) -> int:
        feed, progress, layout = self._parts
        size = feed.size(progress.handle.seed(), progress.handle.next()[0])
        return int(layout.count_steps(size)[1])


def attach_samplers(prepared: PreparedLoader, loader: DataLoader[Any], sampler: Any) -> None:
    """Makes set_epoch() on the prepared loader's samplers move its cursor.

    One of samestep's samplers tells the loader itself; any other gets a stand-in. The attributes
    are set through vars(), because a DataLoader refuses to have its samplers assigned.
    """
    if is_native(sampler):
        sampler._followers.add(prepared)
    steered = sampler if is_native(sampler) else _SamplerProxy(sampler, prepared)
    batches: Any = loader.batch_sampler
    if sampler is batches:
        steered = _SamplerProxy(loader.sampler, prepared)
    elif batches is not None:
        batches = BatchSampler(steered, batches.batch_size, batches.drop_last)
    if batches is not None:
        indexed = isinstance(prepared._feed, IndexedFeed)
        batches = (_BatchSamplerProxy if indexed else _SamplerProxy)(batches, prepared)
    vars(prepared).update(sampler=steered, batch_sampler=batches)
