"""What lies between a prepared loader's cursor and its data."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple

from samestep._loader.step import Delivery
from samestep._samplers.layout import Layout

#: The remedy for ranks whose cursors differ.
IN_STEP = "Take the same batches on every rank."


class Leg(NamedTuple):
    seed: int
    epoch: int
    start: int
    layout: Layout
    steps: bool
    #: That of the last delivery, if it ended at `start`.
    place: Any = None


class Feed(ABC):
    #: The name of the order, as states hold it.
    order: str

    @abstractmethod
    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        """The rest of an epoch. The last delivery has `ended` set."""

    @abstractmethod
    def size(self, seed: int, epoch: int) -> int:
        """An epoch's positions. Raises TypeError where they are unknown."""

    def identity(self, seed: int, epoch: int) -> tuple[int, str]:
        """The state's size and digest. A stream's size is -1."""
        return -1, ""

    @abstractmethod
    def sample(self, seed: int, epoch: int) -> str:
        """A digest of the epoch's start, for ranks to compare."""

    @abstractmethod
    def batch_at(self, leg: Leg, count: int | None) -> Any:
        """The batch at `leg.start`."""

    def indices_at(self, leg: Leg, count: int | None) -> list[Any]:
        raise TypeError("indices_at: a stream has no indices. Use batch_at to see its rows.")

    def is_even(self, leg: Leg) -> bool:
        """Whether plain iteration gives all ranks equally many batches."""
        return leg.layout.count_steps(self.size(leg.seed, leg.epoch), leg.start)[2]

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Hears of the caller's set_epoch()."""

    def save_place(self, place: Any, gather: bool) -> dict[str, Any]:
        """The state's further fields, from the last delivery's place."""
        return {}

    def load_place(self, state: dict[str, Any]) -> Any:
        """The reverse. It raises ValueError for damage, and changes nothing."""
        return None
