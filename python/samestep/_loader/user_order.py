"""A sampler of the caller's own as an order: it runs once an epoch, under keyed generators."""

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

#: The most items taken from a sampler without a length.
_MOST = 2**24


def layers_of(sampler: Any) -> Iterator[Any]:
    """A sampler, and those inside it."""
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)


def _plain(item: Any) -> Any:
    """Python's own int for NumPy's and torch's, so that digests and states see no difference."""
    if isinstance(item, np.integer) or (isinstance(item, torch.Tensor) and item.dim() == 0):
        return operator.index(item)
    return item


class UserOrder:
    def __init__(
        self, sampler: Iterable[Any], batched: bool, split_size: int | None = None
    ) -> None:
        """With `split_size`, the sampler's batches of that size are taken apart."""
        self.batched = batched
        self.name = "batch_sampler" if batched else "sampler"
        self._sampler = sampler
        self._split_size = split_size
        #: The last two epochs. Running a sampler again could give other items.
        self._epochs: dict[tuple[int, int], Any] = {}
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
        with as_in_a_worker(), ExitStack() as restore:
            key_fetch(make_key(Purpose.EPOCH, seed, epoch, 0))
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
        items = self._epochs.pop((seed, epoch), None)
        self._epochs[seed, epoch] = self._read_epoch(seed, epoch) if items is None else items
        if len(self._epochs) > 2:
            del self._epochs[next(iter(self._epochs))]
        return self._epochs[seed, epoch]

    def size(self, seed: int, epoch: int, exact: bool = True) -> int:
        """The positions in an epoch.

        len() must not run a sampler early, because its weights may still change before its epoch.
        So it asks without `exact`, and gets the sampler's own length if that has proved true.
        """
        trusted = not exact and self._len_is_true and (seed, epoch) not in self._epochs
        return (trusted and self._claimed_size()) or len(self._items(seed, epoch))

    def digest(self, seed: int, epoch: int) -> str:
        first = self._items(seed, epoch)[:64]
        return digest_text(first.tolist() if isinstance(first, np.ndarray) else first)

    def read(self, seed: int, epoch: int, spans: torch.Tensor) -> list[list[Any]]:
        items = self._items(seed, epoch)
        positions = NativeOrder("_sequential", len(items)).read(0, 0, spans)
        if isinstance(items, np.ndarray):
            return [items[batch].tolist() for batch in positions]
        if self.batched:
            return [[index for at in batch for index in items[at]] for batch in positions]
        return [[items[position] for position in batch] for batch in positions]
