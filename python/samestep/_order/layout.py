"""The C++ shard arithmetic, as Python values."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from samestep._base.checks import MAX_SIZE
from samestep._native import ops

#: Roughly the most positions that plan() reads for this rank at once, unless one step has more.
_CHUNK = 8192
#: The tail of a layout whose steps run on into the next epoch; see Tail in csrc/order/plan.h.
ACROSS = 3


class Part(NamedTuple):
    """The plan for one batch: `length` positions, of which the first `real` are not padding."""

    slot: int
    position: int
    length: int
    real: int


class Layout(NamedTuple):
    """The shape of a step, which is `slots` batches of `batch_size` positions, as a rank sees it.

    Plain iteration has one slot for each rank. `tail` says whether a short last step is kept,
    dropped, padded or filled from the next epoch; see Tail in csrc/order/plan.h.
    """

    batch_size: int
    slots: int
    ranks: int
    rank: int
    tail: int
    #: Whether slot k goes to rank k mod `ranks`. Otherwise each rank takes a range of slots.
    interleaved: bool = False

    @property
    def step_size(self) -> int:
        return self.batch_size * self.slots

    def resized(self, positions: int | None) -> "Layout":
        """Returns the layout with a global batch of so many positions, if that is given."""
        return Layout(*ops._resized(self, positions))

    def count_steps(self, size: int, start: int = 0) -> tuple[int, int, bool]:
        """Returns three facts about the positions from `start` to `size`.

        They are the number of steps, the number in which this rank has a part, and whether every
        rank has a part in every step.
        """
        return ops._count_steps(self, size, start)

    def parts(self, position: int, size: int = MAX_SIZE) -> list[Part]:
        """This rank's parts of the step at `position`."""
        return [Part(*row) for row in ops._plan_steps(self, size, position, 0, 1)[1].tolist()]

    def plan(
        self, size: int, start: int, read: Callable[[torch.Tensor], list[list[Any]]]
    ) -> Iterator[tuple[int, int, list[tuple[list[int], list[Any]]]]]:
        """Yields each step's position and end, and this rank's parts with their indices.

        A part is a list of a Part's fields. `read` takes a tensor with a position and a length in
        each row, and returns the indices for each row.
        """
        most = max(1, min(256, _CHUNK * self.ranks // self.step_size))
        first, count, total = 0, 1, self.count_steps(size, start)[0]
        while first < total:
            steps, parts = ops._plan_steps(self, size, start, first, count)
            filled = zip(parts.tolist(), read(parts[:, 1:3]), strict=True)
            for position, end, own in steps.tolist():
                yield position, end, list(islice(filled, own))
            # Planning many steps at once spreads the cost of a call into C++. Start with one and
            # grow, so that the first batch does not wait for the indices of later ones.
            first, count = first + count, min(4 * count, most)


class Rules(NamedTuple):
    """The options that decide who takes which positions; see ShardRules in csrc/order/plan.h."""

    batch_size: int
    ranks: int = 1
    rank: int = 0
    drop_last: bool = False
    even_batches: bool = False
    split_batches: bool = False
    #: Whether a batch sampler makes the batches, so that a position is a whole batch.
    batched: bool = False
    lanes: int = 0

    def shard_layout(self, who: str) -> Layout:
        return Layout(*ops._batch_layout(who, self))
