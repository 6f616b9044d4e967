"""What the feed of a map-style dataset needs of an order, and that for the orders in C++."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from samestep._data.order_samplers import NativeOrder, read_spans
from samestep._native import OrderHandle

#: How many of a sampler's weights are kept, for replays of the epochs that had them.
_MOST_WEIGHTS = 4


class Epoch(Protocol):
    """One epoch of an order."""

    #: What a state holds: the number of positions, or -1 if there may be no end, and a digest.
    size: int
    digest: str
    #: Whether the seed decided anything about it.
    shuffled: bool

    def reach(self, position: int) -> int | None:
        """Returns the number of positions, or None if all that is known is that there are more."""

    def read(self, spans: torch.Tensor) -> list[list[Any]]:
        """Returns the indices of each row of `spans`, a position and a length."""

    def spares(self, epoch: int, first: int) -> list[Any]:
        """Returns the spares of the stretch that starts at `first`; see csrc/order/skips.h."""

    def release(self, position: int) -> None:
        """Hears that nothing before `position` is needed, other than the start for padding."""

    def contents(self) -> str:
        """Returns a digest of the indices for ranks to compare, unless `digest` settles them."""


class Order(Protocol):
    name: str
    batched: bool

    def epoch(self, seed: int, epoch: int, start: int | None = None) -> Epoch:
        """Returns the epoch. With `start`, a leg is about to hand it out from there."""

    def replayed(self, seed: int, epoch: int, position: int) -> Epoch:
        """Returns the epoch from `position` on, without any effect on what the passes get."""

    def length(self, seed: int, epoch: int) -> int:
        """Returns the epoch's number of positions, for len(). Raises TypeError if it has no end."""

    def set_epoch(self, epoch: int) -> None:
        """Hears of the caller's set_epoch()."""


class _ComputedEpoch:
    def __init__(
        self, order: NativeOrder, live: OrderHandle | None, seed: int, epoch: int, across: bool
    ) -> None:
        """Without `live`, the order has other weights than the loader was prepared with."""
        self._reweighted, live = live is None, order.handle if live is None else live
        self.size, self.digest = order.positions, order.digest
        self.shuffled = order.name != "sequential"
        self._live, self._seed, self._epoch, self._across = live, seed, epoch, across

    def reach(self, position: int) -> int:
        return self.size

    def read(self, spans: torch.Tensor) -> list[list[Any]]:
        return read_spans(self._live, self._seed, self._epoch, self._across, spans)

    def spares(self, epoch: int, first: int) -> list[Any]:
        return self._live.spares(self._seed, epoch, first)

    def release(self, position: int) -> None:
        pass

    def contents(self) -> str:
        return self.digest if self._reweighted else ""


class ComputedOrder:
    """An order in C++. It is a pure function of seed, epoch and position, so a replay is free.

    `current` returns the order under the sampler's present weights, if those can be assigned. Each
    epoch keeps the one that it began with.
    """

    def __init__(
        self, order: NativeOrder, current: Callable[[], NativeOrder] | None = None
    ) -> None:
        self.name, self.batched, self._current = order.name, order.batched, current
        #: The order that the loader was prepared with. `live` is that order under the changes that
        #: were made to the run since, such as set_weights().
        self.live, self._first = order.handle, order
        #: For replays, the last few orders that the sampler had, each with the first epoch that
        #: used it. `_begun` is the latest epoch that a pass has begun.
        self._orders, self._begun = [(0, order)], -1

    def _order_of(self, epoch: int, start: int | None) -> NativeOrder:
        if self._current is None:
            return self._first
        if epoch > self._begun or start == 0:
            order = self._current()
            if start is not None:
                kept = [pair for pair in self._orders if pair[0] < epoch]
                added = [] if kept and kept[-1][1] is order else [(epoch, order)]
                self._orders, self._begun = (kept + added)[-_MOST_WEIGHTS:], epoch
            return order
        if epoch < self._orders[0][0]:
            raise ValueError(
                f"samestep: the sampler's weights of epoch {epoch} are no longer known. Prepare a "
                "loader with those weights."
            )
        return next(order for first, order in reversed(self._orders) if first <= epoch)

    def epoch(self, seed: int, epoch: int, start: int | None = None, across: bool = False) -> Epoch:
        """With `across`, positions past the end count on into the next epoch."""
        order = self._order_of(epoch, start)
        live = self.live if order is self._first else None
        return _ComputedEpoch(order, live, seed, epoch, across)

    def replayed(self, seed: int, epoch: int, position: int) -> Epoch:
        return self.epoch(seed, epoch)

    def length(self, seed: int, epoch: int) -> int:
        return self._order_of(epoch, None).positions

    def set_epoch(self, epoch: int) -> None:
        pass
