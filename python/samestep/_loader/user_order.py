"""A sampler of the caller's own as an order: it is read once an epoch, under keyed generators."""

import operator
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch

from samestep._nested import digest_text
from samestep._rng import Purpose, as_in_a_worker, key_fetch, make_key
from samestep._samplers.samplers import NativeOrder
from samestep._samplers.shard import unbatched

#: The most items taken from a sampler without a length, so that an endless one gives an error.
_MOST = 2**24


def layers_of(sampler: Any) -> Iterator[Any]:
    """Yields a sampler and those that it wraps. The limit on their number stops a cycle."""
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)


def _plain(item: Any) -> Any:
    """Turns NumPy's and torch's integers into Python's, so that equal indices have one digest."""
    if isinstance(item, np.integer) or (isinstance(item, torch.Tensor) and item.dim() == 0):
        return operator.index(item)
    return item


class UserOrder:
    """The order of a sampler that samestep cannot compute by position.

    Sharding, resuming and replay all need to reach any position, so each epoch is read whole and
    held in memory. The sampler is read under generators seeded from the epoch's key, so that every
    rank gets the same items.
    """

    def __init__(
        self, sampler: Iterable[Any], batched: bool, split_size: int | None = None
    ) -> None:
        """With `split_size`, the sampler's batches of that size are taken apart."""
        self.batched = batched
        self.name = "batch_sampler" if batched else "sampler"
        self._sampler = sampler
        self._split_size = split_size
        #: The items of the two epochs used last, by seed and epoch. They are kept because reading a
        #: sampler again could give other items. It takes two because, between epochs, the state
        #: belongs to the finished epoch and the next batch to the following one.
        self._epochs: dict[tuple[int, int], Any] = {}
        #: Whether the sampler's len() was the number of positions in the epoch read last.
        self._len_is_true = False
        if isinstance(sampler, Iterator):
            raise TypeError(
                f"prepare: a sampler must serve many epochs; got a {type(sampler).__name__}, which "
                "runs once. Pass a list, or a class with __iter__."
            )

    def set_epoch(self, epoch: int) -> None:
        for layer in layers_of(self._sampler):
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)

    def _claimed_size(self) -> int | None:
        try:
            return len(self._sampler) if isinstance(self._sampler, Sized) else None
        except (TypeError, NotImplementedError):
            return None

    def _read_epoch(self, seed: int, epoch: int) -> Any:
        """Returns all items of an epoch; as an array, to save memory, if they are integers."""
        with as_in_a_worker(), ExitStack() as restore:
            key_fetch(make_key(Purpose.EPOCH, seed, epoch, 0))
            # A sampler's own generator depends on how many epochs it has served, which a resumed
            # run cannot repeat. Replace it with a keyed one while the epoch is read.
            for depth, layer in enumerate(layers_of(self._sampler)):
                if isinstance(own := getattr(layer, "generator", None), torch.Generator):
                    restore.callback(setattr, layer, "generator", own)
                    key = make_key(Purpose.EPOCH, seed, epoch, 1, depth)
                    layer.generator = torch.Generator(own.device).manual_seed(key)
            self.set_epoch(epoch)
            claimed = self._claimed_size()
            most = _MOST if claimed is None else max(2 * claimed, 2**20)
            items = list(islice(self._sampler, most + 1))
        if len(items) > most or not items:
            raise ValueError(
                f"prepare: a sampler must yield an epoch and end; {type(self._sampler).__name__} "
                f"yielded {f'over {most}' if items else 'no'} items. Give it a true __len__, and "
                "loop over epochs instead."
            )
        self._len_is_true = claimed == len(items) and self._split_size is None
        if self._split_size is not None:
            items = list(unbatched("prepare", items, self._split_size))
        if self.batched:
            return [[_plain(index) for index in batch] for batch in items]
        items = [_plain(item) for item in items]
        small = all(type(item) is int and abs(item) < 2**63 for item in items)
        return np.array(items, np.int64) if small else items

    def _items(self, seed: int, epoch: int) -> Any:
        """Returns an epoch's items, and reads the sampler only if they are not held."""
        items = self._epochs.pop((seed, epoch), None)
        self._epochs[seed, epoch] = self._read_epoch(seed, epoch) if items is None else items
        if len(self._epochs) > 2:
            del self._epochs[next(iter(self._epochs))]
        return self._epochs[seed, epoch]

    def size(self, seed: int, epoch: int, exact: bool = True) -> int:
        """Returns the number of positions in an epoch.

        len(loader) must not read an epoch early, because the sampler's weights may still change
        before that epoch begins. So it asks without `exact`, and gets the sampler's own length if
        that has proved true.
        """
        trusted = not exact and self._len_is_true and (seed, epoch) not in self._epochs
        return (trusted and self._claimed_size()) or len(self._items(seed, epoch))

    def digest(self, seed: int, epoch: int) -> str:
        """Returns a digest of the first items, by which a state notices another sampler."""
        first = self._items(seed, epoch)[:64]
        return digest_text(first.tolist() if isinstance(first, np.ndarray) else first)

    def read(self, seed: int, epoch: int, spans: torch.Tensor) -> list[list[Any]]:
        items = self._items(seed, epoch)
        # A sequential order lists each span's positions, and wraps padding around to the start.
        positions = NativeOrder("_sequential", len(items)).read(0, 0, spans)
        if isinstance(items, np.ndarray):
            return [items[batch].tolist() for batch in positions]
        if self.batched:
            return [[index for at in batch for index in items[at]] for batch in positions]
        return [[items[position] for position in batch] for batch in positions]
