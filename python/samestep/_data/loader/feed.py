"""What lies between a prepared loader's cursor and its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.step import Delivery
from samestep._distributed.group import Group
from samestep._native import OrderHandle
from samestep._order.layout import Layout

#: The remedy for ranks whose cursors differ.
IN_STEP = "Take the same batches on every rank."


class Leg(NamedTuple):
    """A stretch of a pass during which nobody else moves the cursor. It begins at `start`.

    A pass is one leg, unless set_epoch(), a load or another pass moves the cursor under it. What
    was fetched ahead is then useless, and the pass goes on with a new leg or ends.
    """

    seed: int
    epoch: int
    start: int
    layout: Layout
    #: Whether the pass is over steps(), as opposed to plain iteration.
    steps: bool
    #: Where the stream stands at `start`, if the last delivery or a loaded state tells that.
    place: Any = None


class Feed(ABC):
    """Fetches the data for a prepared loader, which itself knows only the cursor.

    There is one kind for map-style datasets, one for whole streams and one for lanes. A feed never
    moves the cursor, so it may fetch ahead freely.
    """

    #: The name of the order, as states hold it.
    order: str
    #: The fingerprint of the dataset's token files, if it has any.
    data = ""
    #: The kernels that all the caller's code computes with. Change them with use_kernels().
    kernels: FetchKernels

    @abstractmethod
    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        """Yields the epoch's steps from `leg.start`. The last delivery has `ended` set."""

    @abstractmethod
    def forget(self) -> None:
        """Drops all that has been read or fetched, and the workers."""

    def use_kernels(self, portable: bool) -> None:
        if portable != self.kernels.portable:
            self.kernels.portable = portable
            self.forget()

    def size(self, seed: int, epoch: int) -> int:
        """Returns the number of positions in an epoch, for len(). Raises TypeError if unknown."""
        raise TypeError("len: this loader cannot know its length. Count steps instead.")

    def identity(self, seed: int, epoch: int) -> tuple[int, str]:
        """Returns the size and digest that identify the order in a state. A stream's size is -1."""
        return -1, ""

    @abstractmethod
    def sample(self, seed: int, epoch: int) -> str:
        """Returns a digest of the epoch's start, by which ranks notice that their data differs."""

    @abstractmethod
    def batch_at(self, leg: Leg, count: int | None) -> Any:
        """The batch at `leg.start`."""

    def indices_at(self, leg: Leg, count: int | None) -> list[Any]:
        raise TypeError("indices_at: a stream has no indices. Use batch_at to see its rows.")

    def is_even(self, leg: Leg) -> bool:
        """Whether plain iteration gives all ranks equally many batches."""
        # Where the length is unknown, even a single last position must leave the ranks level.
        return leg.layout.count_steps(1)[2]

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Passes the caller's set_epoch() on to a sampler or stream that may depend on it."""

    def follow(self, seed: int, epoch: int) -> None:  # noqa: B027
        """Hears of the loader's epoch whenever that may have changed, and for whatever reason."""

    def plan_changes(self, changes: str) -> Callable[[], None]:
        """Checks that a state's changes fit the order, and returns a function that applies them."""
        return lambda: None

    def computed_order(self, who: str) -> OrderHandle:
        """Returns the order in C++. Raises ValueError, in the name of `who`, if there is none."""
        raise ValueError(
            f"{who} needs one of samestep's orders; got {self.order!r}. Use a map-style dataset, "
            "with shuffle=True, no sampler, or one of samestep's samplers."
        )

    def use_order(self, order: OrderHandle) -> None:
        """Replaces what computed_order() returns by that order under other changes."""
        raise NotImplementedError

    def check_across(self) -> None:
        """Raises ValueError unless a step can hold samples of two epochs."""
        self.computed_order("steps: across_epochs")

    def shuffles(self, seed: int, epoch: int) -> bool:
        """Tells whether the seed decides the order of an epoch."""
        return False

    def probe(self, group: Group, seed: int, epoch: int, dispatched: bool) -> tuple[str, str]:
        """Returns the digests by which a state knows the data, and a refusal or "". Collective."""
        return "", ""

    def sample_digests(self, seed: int, epoch: int) -> str:
        """Returns the digests of probe() alone. It never communicates."""
        return ""

    def save_place(self, place: Any, gather: bool) -> dict[str, Any]:
        """Returns the fields that record a stream's place in a state.

        `place` is None if it is unknown. `gather` says whether the call may be collective.
        """
        return {}

    def load_place(self, state: dict[str, Any]) -> Any:
        """Returns the place in a state, and changes nothing. Raises ValueError if it is damaged."""
        return None
