"""What a loader hands out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from samestep._base.checks import signed
from samestep._base.generators import callers_generators_kept, key_caller
from samestep._order.keys import make_key
from samestep._order.layout import Layout
from samestep._order.progress import Progress, Reached


class Batch(NamedTuple):
    """A fetched batch, with its slot, its first position and its number of samples."""

    slot: int
    position: int
    samples: int
    #: How many of the samples are not padding. Those come first.
    real: int
    value: Any
    #: How many of the samples that `collate_fn` was given are None. It may have dropped them.
    gaps: int = 0


def count_gaps(samples: Any) -> int:
    return list(map(id, samples)).count(id(None)) if isinstance(samples, list) else 0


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


class _Batches(list[Any]):
    """A step's micro-batches. Iterating over them keys the generators for each."""

    def __init__(self, seed: int, epoch: int, parts: list[Batch], device: torch.device) -> None:
        super().__init__(part.value for part in parts)
        self._seed, self._epoch, self._device = seed, epoch, device
        self._positions = [part.position for part in parts]
        #: A reducer sets this during its step, in which it keys the micro-batches itself.
        self.in_reducer = False

    def __iter__(self) -> Iterator[Any]:
        return self.keyed(self[:])

    def keyed(self, batches: list[Any]) -> Iterator[Any]:
        """Iterates over `batches`, which the caller may have put in the place of these."""
        if self.in_reducer or not batches or len(batches) != len(self._positions):
            yield from batches
            return
        with callers_generators_kept():
            for batch, position in zip(batches, self._positions, strict=True):
                key = make_key("iterated batch", self._seed, self._epoch, position)
                key_caller(self._device, key)
                yield batch

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class Step:
    """This rank's part of one optimizer step. Iterating over it yields `batches`.

    In a loop over a step or its `batches`, the global generators are keyed for each micro-batch. So
    noise that you draw there is the same on any number of ranks. Yours come back after the loop.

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
    _loader: tuple[Progress, Reached] | None = None
    #: Whether the caller's generators were seeded as it was handed out.
    _seeded = False

    def __init__(
        self,
        seed: int,
        epoch: int,
        position: int,
        layout: Layout,
        parts: list[Batch],
        device: torch.device,
    ) -> None:
        self.epoch = epoch
        self.position = position
        self._keyed_batches, self._device = _Batches(seed, epoch, parts, device), device
        self.batches: list[Any] = self._keyed_batches
        self._seed = seed
        self._layout = layout
        self._parts = parts

    @property
    def _progress(self) -> Progress | None:
        return self._loader[0] if self._loader else None

    def _begin(self) -> bool:
        """Tells the loader that training begins. Returns whether its journal wants a digest."""
        loader = self._loader
        return loader is not None and loader[0].begin_step((self.epoch, self.position), loader[1])

    def __getstate__(self) -> dict[str, Any]:
        # Plain tuples keep the names of private classes out of a pickle.
        plain = {"_layout": tuple(self._layout), "_parts": list(map(tuple, self._parts))}
        own = {k: v for k, v in vars(self).items() if k not in ("_loader", "_keyed_batches")}
        return own | plain

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stored step may have an unsigned seed, and may lack its device.
        where = signed(state["_seed"]), state["epoch"], state["position"], Layout(*state["_layout"])
        parts = [Batch(*fields) for fields in state["_parts"]]
        Step.__init__(self, *where, parts, state.get("_device", torch.device("cpu")))
        self.batches[:] = state["batches"]

    def __iter__(self) -> Iterator[Any]:
        return self._keyed_batches.keyed(self.batches[:])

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
