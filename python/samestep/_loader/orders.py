"""What the feed of a map-style dataset needs of an order, and that for the orders in C++."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from samestep._native import OrderHandle
from samestep._samplers.samplers import NativeOrder, read_spans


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

    def spares(self, epochs_later: int, first: int) -> list[Any]:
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

    def replayed(self, seed: int, epoch: int, position: int) -> AbstractContextManager[Epoch]:
        """Gives the epoch from `position` on, without any effect on what the passes get."""

    def length(self, seed: int, epoch: int) -> int:
        """Returns the epoch's number of positions, for len(). Raises TypeError if it has no end."""

    def set_epoch(self, epoch: int) -> None:
        """Hears of the caller's set_epoch()."""


class _ComputedEpoch:
    def __init__(
        self, order: NativeOrder, live: OrderHandle, seed: int, epoch: int, across: bool
    ) -> None:
        self.size, self.digest = order.positions, order.digest
        self.shuffled = order.name != "sequential"
        self._live, self._seed, self._epoch, self._across = live, seed, epoch, across

    def reach(self, position: int) -> int:
        return self.size

    def read(self, spans: torch.Tensor) -> list[list[Any]]:
        return read_spans(self._live, self._seed, self._epoch, self._across, spans)

    def spares(self, epochs_later: int, first: int) -> list[Any]:
        return self._live.spares(self._seed, self._epoch + epochs_later, first)

    def release(self, position: int) -> None:
        pass

    def contents(self) -> str:
        return ""


class ComputedOrder:
    """An order in C++. It is a pure function, so it keeps nothing and cannot be disturbed."""

    def __init__(self, order: NativeOrder) -> None:
        self.name, self.batched, self._order = order.name, order.batched, order
        #: The order under the run's changes.
        self.live = order.handle

    def across(self, seed: int, epoch: int) -> Epoch:
        """Returns the epoch, in which positions past the end count on into the next."""
        return _ComputedEpoch(self._order, self.live, seed, epoch, True)

    def epoch(self, seed: int, epoch: int, start: int | None = None) -> Epoch:
        return _ComputedEpoch(self._order, self.live, seed, epoch, False)

    def replayed(self, seed: int, epoch: int, position: int) -> AbstractContextManager[Epoch]:
        return nullcontext(self.epoch(seed, epoch))

    def length(self, seed: int, epoch: int) -> int:
        return self._order.positions

    def set_epoch(self, epoch: int) -> None:
        pass
