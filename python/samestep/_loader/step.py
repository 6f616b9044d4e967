"""What a loader hands out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from samestep._samplers.layout import Layout


class Batch(NamedTuple):
    slot: int
    position: int
    samples: int
    #: The samples before the padding.
    real: int
    value: Any


class Delivery(NamedTuple):
    """This rank's part of the positions from `position` to `end`."""

    position: int
    end: int
    #: Whether `end` is the end of the epoch.
    ended: bool
    #: None if those positions make no step.
    batches: list[Batch] | None
    #: Where a stream stands afterwards.
    place: Any = None


class Step:
    """One optimizer step. `batches` holds this rank's micro-batches, which may be none."""

    def __init__(
        self, seed: int, epoch: int, position: int, layout: Layout, parts: list[Batch]
    ) -> None:
        self.epoch = epoch
        self.position = position
        self.batches: list[Any] = [part.value for part in parts]
        self._seed = seed
        self._layout = layout
        self._parts = parts

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __repr__(self) -> str:
        return f"Step(epoch={self.epoch}, position={self.position}, {len(self.batches)} batches)"


class Steps:
    """What `loader.steps()` returns. Each pass runs from the cursor to the end of its epoch."""

    def __init__(self, begin: Callable[[], Iterator[Step]], count: Callable[[], int]) -> None:
        self._begin, self._count = begin, count

    def __iter__(self) -> Iterator[Step]:
        return self._begin()

    def __len__(self) -> int:
        """The steps of a whole epoch, on any number of ranks."""
        return self._count()
