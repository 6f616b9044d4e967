"""What lies between a prepared loader's cursor and its data."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple

from samestep._data.layout import Layout
from samestep._data.step import Delivery


class Pass(NamedTuple):
    seed: int
    epoch: int
    start: int
    layout: Layout
    steps: bool
    #: That of the last delivery, if it ended at `start`.
    mark: Any = None


class Feed(ABC):
    #: Whether plain iteration starts each pass at 0, as evaluation needs.
    rewinds = False

    @abstractmethod
    def deliver(self, run: Pass) -> Generator[Delivery, None, None]:
        """The rest of an epoch. The last delivery has `ended` set."""

    @abstractmethod
    def size(self, seed: int, epoch: int) -> int:
        """An epoch's positions. Raises TypeError where they are unknown."""

    @abstractmethod
    def identity(self, seed: int, epoch: int) -> dict[str, Any]:
        """The state's order, size and digest. A stream's size is -1."""

    @abstractmethod
    def sample(self, seed: int, epoch: int) -> str:
        """A digest of the epoch's start, for ranks to compare."""

    @abstractmethod
    def batch_at(self, run: Pass, count: int | None) -> Any:
        """The batch at `run.start`."""

    def indices_at(self, run: Pass, count: int | None) -> list[Any]:
        raise TypeError("indices_at: a stream has no indices. Use batch_at to see its rows.")

    def is_even(self, run: Pass) -> bool:
        """Whether plain iteration gives all ranks equally many batches."""
        return run.layout.count_steps(self.size(run.seed, run.epoch), run.start)[2]

    def check_steps(self, layout: Layout) -> None:  # noqa: B027
        """Hears of a call to steps(), and may refuse it."""

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Hears of the caller's set_epoch()."""

    def save_mark(self, mark: Any, gather: bool) -> dict[str, Any]:
        """The state's further fields, from the last delivery's mark."""
        return {}

    def load_mark(self, state: dict[str, Any]) -> Any:
        """The reverse. It raises ValueError for damage, and changes nothing."""
        return None
