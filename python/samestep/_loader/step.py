"""What a loader hands out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from samestep._loader.progress import Progress
from samestep._samplers.layout import Layout


class Batch(NamedTuple):
    """A fetched batch, with its slot, its first position and its number of samples."""

    slot: int
    position: int
    samples: int
    #: How many of the samples are not padding. Those come first.
    real: int
    value: Any
    #: Whether `collate_fn` was given samples that are None, which it may have dropped.
    has_gaps: bool = False


def has_gaps(samples: Any) -> bool:
    return isinstance(samples, list) and id(None) in map(id, samples)


class Delivery(NamedTuple):
    """What a feed yields for one step: this rank's part of positions `position` to `end`."""

    position: int
    end: int
    #: Whether `end` is the end of the epoch.
    ended: bool
    #: Empty if the step has no batch for this rank. None if there is no step at all, and the
    #: delivery only moves the cursor to the epoch's end.
    batches: list[Batch] | None
    #: Where a stream stands after this step: a Place, or with lanes one for each lane.
    place: Any = None


class Step:
    """This rank's part of one optimizer step. Iterating over it yields `batches`.

    Get one from `PreparedLoader.steps`; the constructor is private.

    Attributes:
        epoch: The step's epoch.
        position: The step's first position, which is equal on all ranks.
        batches: This rank's micro-batches. The list is empty if the step has none for this rank,
            which must call `GradientReducer.backward` all the same.

    Example:
        >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2))
        >>> step = next(iter(loader.steps(4)))
        >>> step.epoch, step.position, [batch.tolist() for batch in step.batches]
        (0, 0, [[0, 1], [2, 3]])
    """

    #: The loader's, which a reducer tells what becomes of the step. A copy of a step has none,
    #: since it may be in another process than its loader.
    _progress: Progress | None = None

    def __init__(
        self,
        seed: int,
        epoch: int,
        position: int,
        layout: Layout,
        parts: list[Batch],
        progress: Progress,
    ) -> None:
        self.epoch = epoch
        self.position = position
        self.batches: list[Any] = [part.value for part in parts]
        self._seed = seed
        self._layout = layout
        self._parts = parts
        self._progress = progress

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": None}

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __repr__(self) -> str:
        return f"Step(epoch={self.epoch}, position={self.position}, {len(self.batches)} batches)"


class Steps:
    """An iterable of steps. Each pass goes from the loader's cursor to the end of its epoch.

    Get one from `PreparedLoader.steps`; the constructor is private. With lanes or
    `dispatch_batches`, taking a step is collective.

    Example:
        >>> steps = samestep.prepare(DataLoader(range(10), batch_size=2)).steps(4)
        >>> len(steps)
        3
        >>> [(step.epoch, step.position) for step in steps]
        [(0, 0), (0, 4), (0, 8)]
        >>> next(iter(steps)).epoch
        1
    """

    def __init__(self, begin: Callable[[], Iterator[Step]], count: Callable[[], int]) -> None:
        self._begin, self._count = begin, count

    def __iter__(self) -> Iterator[Step]:
        return self._begin()

    def __len__(self) -> int:
        """Returns the number of steps in a whole epoch, which is the same on any number of ranks.

        Raises:
            TypeError: For lanes, for a stream without a `len()`, and across epochs.
        """
        return self._count()
