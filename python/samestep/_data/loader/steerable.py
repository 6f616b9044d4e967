"""The methods that change a live run. C++ has their rules, in csrc/order/history.h."""

from typing import Any

from samestep._base.checks import integer, numbers
from samestep._data.loader.feed import Feed
from samestep._distributed.group import Group
from samestep._native import ops
from samestep._order.layout import Rules
from samestep._order.progress import Progress


class Steerable:
    """The part of `PreparedLoader` that changes its course, and records that in its state."""

    _feed: Feed
    _group: Group
    _progress: Progress
    _rules: Rules
    #: Weights that were assigned to the mixture's sampler, and the first epoch that they are for.
    _assigned: tuple[Any, int] | None = None

    def _assign_weights(self, weights: Any) -> None:
        epoch, position = self._progress.handle.next()
        self._assigned = weights, epoch + (position > 0)

    def _take_assigned_weights(self) -> None:
        """Call it as a pass begins. Collective if there are any."""
        if self._assigned is not None:
            epoch, position = self._progress.handle.next()
            if position == 0 or epoch >= self._assigned[1]:
                weights, self._assigned = self._assigned[0], None
                self.set_weights(weights)

    def _follow(self) -> None:
        """Tells the feed the next batch's epoch."""
        progress = self._progress.handle
        self._feed.follow(progress.seed(), progress.next()[0])

    @property
    def changes(self) -> list[str]:
        """A line for each change that the state records, with where it took effect."""
        return ops._describe_changes(self._progress.handle.changes())

    def seek(self, epoch: int, position: int) -> None:
        """Moves the cursor, forwards or back, and records that in the state. Collective.

        A running pass follows it within its epoch, and otherwise ends, unless it runs across
        epochs. A stream is read from its start up to there. Lanes can only go to position 0.

        Args:
            epoch: The epoch of the next batch.
            position: Its position, from 0 to the epoch's size.

        Raises:
            ValueError: On every rank, if the ranks pass other arguments or have other cursors, or
                if an argument is out of range. The cursor then stays.
            TypeError: If an argument is not an integer.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2))
            >>> loader.seek(0, 4)
            >>> [batch.tolist() for batch in loader], loader.changes
            ([[4, 5], [6, 7]], ['epoch 0, position 0: seek to epoch 0, position 4'])
        """
        with self._group.failing_together("seek"):
            epoch, position = integer("seek", "epoch", epoch), integer("seek", "position", position)
            if self._rules.lanes and position > 0:
                raise ValueError(
                    f"seek: lanes can only go to the start of an epoch; got position {position}. "
                    "To leave steps out, take them and do not train on them."
                )
            size = self._feed.identity(self._progress.handle.seed(), epoch)[0]
        self._progress.handle.seek(self._group.name, epoch, position, size)
        self._follow()

    def set_weights(self, weights: Any) -> None:
        """Gives the sources of a `MixtureSampler` new weights, from the next batch on. Collective.

        The state records it, so a resume and `batch_at` give what the run saw. No source repeats or
        skips a sample. Sources that have grown or were added are used in full from here.

        Args:
            weights: One weight for each source, by the rules of `MixtureSampler`.

        Raises:
            ValueError: On every rank, if the ranks pass other weights or have other cursors, if the
                weights break those rules, or if the loader has no `MixtureSampler`.
            TypeError: If `weights` is not a flat sequence of numbers.

        Example:
            >>> sampler = samestep.MixtureSampler([100, 100], [1, 1], num_samples=40)
            >>> loader = samestep.prepare(DataLoader(range(200), 10, sampler=sampler))
            >>> batch = next(iter(loader))
            >>> loader.set_weights([0, 1])
            >>> all(batch.min() >= 100 for batch in loader)
            True
        """
        with self._group.failing_together("set_weights"):
            values = numbers("set_weights", "weights", weights, whole=False).tolist()
            order = self._feed.computed_order("set_weights: it")
        self._feed.use_order(self._progress.handle.set_weights(self._group.name, order, values))

    def set_global_batch(self, size: int) -> None:
        """Gives the steps another size from the next on, as a ramp needs. Collective.

        The state records it. From then on it overrides the size that `steps` is given, in a running
        pass and after a resume.

        Args:
            size: The samples in a step over all ranks, a multiple of `batch_size`. With a batch
                sampler other than a plain BatchSampler, it is the number of micro-batches.

        Raises:
            ValueError: On every rank, if the ranks pass other sizes or have other cursors, if
                `steps` would refuse the size, or if the loader has lanes.
            TypeError: If `size` is not an integer.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(14), batch_size=2))
            >>> for step in loader.steps(2):
            ...     print(step.position, len(step.batches))
            ...     loader.set_global_batch(6)
            0 1
            2 3
            8 3
        """
        with self._group.failing_together("set_global_batch"):
            size = integer("set_global_batch", "size", size, 1)
        self._progress.handle.set_global_batch(self._group.name, self._rules, size)
