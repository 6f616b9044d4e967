"""Reads one epoch of a sampler of the caller's own, whole if it ends soon and else bit by bit."""

import operator
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from samestep._base.generators import global_states, set_global_states
from samestep._base.nested import digest_text
from samestep._base.objects.generators import SavedStates
from samestep._data.batch_sampler_shard import unbatched
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.fetch_keys import as_in_a_worker, key_fetch
from samestep._native import ops
from samestep._order.keys import make_key

#: The indices that are read at a time from a sampler that may be endless.
_CHUNK = 2**16
#: A sampler that claims to be longer than this is not read whole. Endless ones often claim so.
_MOST_WHOLE = 2**25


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


def claimed_size(sampler: Any) -> int | None:
    try:
        return len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def tell_epoch(sampler: Any, epoch: int) -> None:
    for layer in layers_of(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)


#: How a sampler's items become positions: `batched`, `split_size` and `padding` of SamplerEpoch.
SamplerCut = tuple[bool, int | None, int]


class SamplerEpoch:
    """An Epoch of a sampler that samestep cannot compute by position, so that it holds the items.

    The sampler is read under generators seeded from the epoch's key, so every rank gets the same
    items. Between two chunks their states are put aside, so where the cuts fall changes nothing.
    With `split_size`, the sampler's batches of that size are taken apart. The first chunk is
    always held, and has at least the `padding` positions that a last step may need again.
    """

    def __init__(
        self, sampler: Any, cut: SamplerCut, kernels: FetchKernels, seed: int, epoch: int
    ) -> None:
        batched, split_size, padding = cut
        self._kernels, self._seed, self._epoch = kernels, seed, epoch
        self._batched, self._key = batched, make_key("epoch", seed, epoch)
        # A sampler's own generator depends on how many epochs it has served, which a resumed run
        # cannot repeat. A keyed one stands in for it while the sampler is read.
        self._stand_ins = []
        for depth, layer in enumerate(layers_of(sampler)):
            if isinstance(own := getattr(layer, "generator", None), torch.Generator):
                key = make_key("sampler generator", seed, epoch, slot=depth)
                self._stand_ins.append((layer, torch.Generator(own.device).manual_seed(key)))
        self._states: Any = None
        #: The chunks after the first that are still held, each with its first position.
        self._later: deque[tuple[int, Any]] = deque()
        self._count = self._needed_from = 0
        with self._keyed():
            keyed, stand_ins = global_states(), SavedStates(own for _, own in self._stand_ins)
            tell_epoch(sampler, epoch)
            claimed = claimed_size(sampler) or 0
            items = sampler if split_size is None else unbatched("prepare", sampler, split_size)
            self._rest: Iterator[Any] | None = iter(items)
            whole = 2 * claimed * (split_size or 1) if claimed <= _MOST_WHOLE else 0
            self._first = self._take(max(whole, padding))
        if self._count == 0:
            raise ValueError(
                f"prepare: a sampler must yield an epoch; {type(sampler).__name__} yielded no "
                "items. Check its data, and that __iter__ starts again each time."
            )
        self.size = self._count if self._rest is None else -1
        self.digest = digest_text(_listed(self._first[:64]))
        self.shuffled = self._states != keyed or stand_ins.moved()

    @contextmanager
    def _keyed(self) -> Iterator[None]:
        with as_in_a_worker(self._kernels), ExitStack() as restore:
            key_fetch(self._key)
            if self._states is not None:
                set_global_states(self._states)
            for layer, generator in self._stand_ins:
                restore.callback(setattr, layer, "generator", layer.generator)
                layer.generator = generator
            yield
            self._states = global_states()

    def _take(self, least: int = 0) -> Any:
        """Reads a chunk, of at least so many items. Integers come as an array, to save memory."""
        assert self._rest is not None
        items: list[Any]
        if self._batched:
            items, indices = [], 0
            for batch in self._rest:
                items.append([_plain(index) for index in batch])
                indices += max(1, len(items[-1]))
                if indices > _CHUNK and len(items) > max(least, 64):
                    break
            else:
                self._rest = None
        else:
            items = list(islice(self._rest, (most := max(least, _CHUNK)) + 1))
            self._rest = self._rest if len(items) > most else None
        self._count += len(items)
        if self._batched or set(map(type, items)) != {int}:
            items = [_plain(item) for item in items]
        small = set(map(type, items)) == {int} and max(map(abs, items)) < 2**63
        return np.array(items, np.int64) if small else items

    def reach(self, position: int) -> int | None:
        while self._rest is not None and self._count <= position:
            with self._keyed():
                self._later.append((self._count, self._take()))
            self.release(self._needed_from)
        return self._count if self._rest is None else None

    def release(self, position: int) -> None:
        self._needed_from = position
        while len(self._later) > 1 and self._later[1][0] <= position:
            self._later.popleft()

    def holds(self, position: int) -> bool:
        """Tells whether everything from `position` on is held, or is yet to be read."""
        return not self._later or self._later[0][0] <= max(position, len(self._first))

    def count_to_end(self, most_indices: int) -> int | None:
        """Reads on and keeps nothing. Returns the size, or None after so many indices."""
        for _ in range(most_indices // _CHUNK):
            self.release(self._count)
            if (size := self.reach(self._count)) is not None:
                return size
        return None

    def _span(self, position: int, length: int) -> list[Any]:
        items: list[Any] = []
        while len(items) < length:
            # Positions past the end are padding, and wrap around to the start.
            at = (position + len(items)) % self._count
            start, chunk = next((c for c in reversed(self._later) if c[0] <= at), (0, self._first))
            assert at < start + len(chunk), "a position was released before it was read"
            items += _listed(chunk[at - start : at - start + length - len(items)])
        return list(chain.from_iterable(items)) if self._batched else items

    def read(self, spans: torch.Tensor) -> list[list[Any]]:
        return [self._span(position, length) for position, length in spans.tolist()]

    def spares(self, epoch: int, first: int) -> list[Any]:
        # Only the first chunk is always held. It is the whole epoch unless that may be endless.
        size = len(self._first) if self.size >= 0 else _CHUNK
        positions = ops._spare_positions(self._seed, self._epoch, first, size)
        return [self._span(position, 1)[0] for position in positions]

    def contents(self) -> str:
        return digest_text(self._first)


def _listed(items: Any) -> list[Any]:
    return items.tolist() if isinstance(items, np.ndarray) else items  # type: ignore[no-any-return]
