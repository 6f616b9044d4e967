"""What the feed of a map-style dataset needs of an order, and that for the orders in C++."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from samestep._samplers.samplers import NativeOrder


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
    def __init__(self, order: NativeOrder, seed: int, epoch: int) -> None:
        self.size, self.digest = order.positions, order.digest
        self.shuffled = order.name != "sequential"
        self._order, self._seed, self._epoch = order, seed, epoch

    def reach(self, position: int) -> int:
        return self.size

    def read(self, spans: torch.Tensor) -> list[list[Any]]:
        return self._order.read(self._seed, self._epoch, spans)

    def release(self, position: int) -> None:
        pass

    def contents(self) -> str:
        return ""


class ComputedOrder:
    """An order in C++. It is a pure function, so it keeps nothing and cannot be disturbed."""

    def __init__(self, order: NativeOrder) -> None:
        self.name, self.batched, self._order = order.name, order.batched, order

    def epoch(self, seed: int, epoch: int, start: int | None = None) -> Epoch:
        return _ComputedEpoch(self._order, seed, epoch)

    def replayed(self, seed: int, epoch: int, position: int) -> AbstractContextManager[Epoch]:
        return nullcontext(self.epoch(seed, epoch))

    def length(self, seed: int, epoch: int) -> int:
        return self._order.positions

    def set_epoch(self, epoch: int) -> None:
        pass
