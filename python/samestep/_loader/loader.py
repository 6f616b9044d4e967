"""The prepared loader: a cursor over a feed."""

import json
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from samestep._checks import integer, optional
from samestep._group import Group
from samestep._loader.dispatch import dispatched
from samestep._loader.feed import Feed, Leg
from samestep._loader.metrics import gather_for_metrics
from samestep._loader.options import Options
from samestep._loader.progress import Progress
from samestep._loader.state import parse_state
from samestep._loader.step import Batch, Delivery, Step, Steps
from samestep._native import ops
from samestep._nested import to_device
from samestep._rng import Purpose, key_caller, make_key
from samestep._samplers.layout import Layout, Rules

#: Each is called with a step's batches, its epoch and its position as it is handed out. This is how
#: a trace sees them.
observers: list[Callable[[Any, int, int], None]] = []


class PreparedLoader(DataLoader[Any]):
    """What prepare() makes of a DataLoader: this rank's batches, from a cursor equal on all.

    The cursor counts what was handed out, never what was fetched ahead. A pass runs from it to the
    end of the epoch, so `break` repeats nothing. Only plain iteration over a SequentialSampler, as
    in evaluation, starts each pass at 0.
    """

    #: Tells accelerate not to shard it again.
    _is_accelerate_prepared = True

    def __init__(
        self,
        loader: DataLoader[Any],
        feed: Feed,
        rules: Rules,
        options: Options,
        group: Group,
        progress: Progress,
    ) -> None:
        # Not DataLoader's own constructor, whose checks would refuse a finished loader's settings.
        vars(self).update(vars(loader), _iterator=None)
        self.device = options.device
        self._feed, self._rules, self._options, self._group = feed, rules, options, group
        self._progress = progress
        self._layout = Layout(*rules.handle().loader_layout())
        self._steps_layout: Layout | None = None
        #: A cursor, and the place where a stream stood when the loader was at that cursor.
        self._place: tuple[int, int, Any] | None = None
        #: The last step's epoch, whether its pass is even, its position and its batches.
        self._last: tuple[int, bool, int, list[Batch]] = (-1, True, -1, [])

    def _place_at(self, epoch: int, position: int) -> Any:
        return self._place[2] if self._place and self._place[:2] == (epoch, position) else None

    @property
    def epoch(self) -> int:
        """The next batch's epoch."""
        return self._progress.handle.next()[0]

    @property
    def position(self) -> int:
        """The next batch's position, counted over all ranks."""
        return self._progress.handle.next()[1]

    def set_epoch(self, epoch: int) -> None:
        """Starts `epoch` from 0. A state just loaded keeps its position in its own epoch."""
        epoch = integer("set_epoch", "epoch", epoch)
        self._progress.handle.set_epoch(epoch)
        self._feed.set_epoch(epoch)

    def _size(self) -> int:
        return self._feed.size(self._progress.handle.seed(), self.epoch)

    def __len__(self) -> int:
        """The batches that a whole epoch gives this rank."""
        return self._layout.count_steps(self._size())[1]

    def __bool__(self) -> bool:
        return True  # A stream has no len() to ask.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._pass(self._layout, steps=False)

    def steps(
        self, global_batch_size: int | None = None, *, micro_batches: int | None = None
    ) -> Steps:
        """Steps of micro-batches that do not depend on the number of ranks. Nothing is padded."""
        if (global_batch_size is None) == (micro_batches is None):
            raise TypeError(
                f"steps: it takes global_batch_size or micro_batches; got {global_batch_size} and "
                f"{micro_batches}. Pass one of them."
            )
        size = optional("steps", "global_batch_size", global_batch_size)
        count = optional("steps", "micro_batches", micro_batches)
        self._steps_layout = layout = Layout(*self._rules.handle().step_layout(size, count))
        return Steps(partial(self._pass, layout, True), lambda: layout.count_steps(self._size())[0])

    def _deliveries(self, leg: Leg) -> Generator[Delivery, None, None]:
        if self._options.dispatch_batches:
            return dispatched(self._feed, leg, self._group, self._options.slice_fn)
        return self._feed.deliver(leg)

    def _pass(self, layout: Layout, steps: bool) -> Iterator[Any]:
        progress = self._progress
        if warning := progress.handle.use_global_batch(layout.step_size):
            warnings.warn(warning, stacklevel=2)
        fields = progress.handle.begin_pass(steps)
        while fields is not None:
            number, seed, epoch, start = fields
            leg = Leg(seed, epoch, start, layout, steps, self._place_at(epoch, start))
            even = steps or layout.ranks == 1 or self._feed.is_even(leg)
            with closing(self._deliveries(leg)) as deliveries:
                for position, end, ended, batches, place in deliveries:
                    handed = batches is not None and (steps or len(batches) > 0)
                    if handed:
                        assert batches is not None
                        item = self._hand_out(leg, position, batches)
                        self._last = epoch, even, position, batches
                    progress.advance(number, end, ended)
                    self._place = epoch, end, place
                    if handed:
                        yield item
                    if ended or not progress.owns(number):
                        break
            fields = progress.handle.follow(epoch)

    def _hand_out(self, leg: Leg, position: int, batches: list[Batch]) -> Any:
        for observer in observers:
            observer([batch.value for batch in batches], leg.epoch, position)
        if self.device.type != "cpu":
            batches = [b._replace(value=to_device(b.value, self.device)) for b in batches]
        if self._options.seed_steps:
            position_and_slot = (position, 1) if leg.steps else (batches[0].position, 0)
            key_caller(self.device, make_key(Purpose.STEP, leg.seed, leg.epoch, *position_and_slot))
        if leg.steps:
            return Step(leg.seed, leg.epoch, position, leg.layout, batches)
        return batches[0].value

    def _state_json(self) -> str:
        """The fields that all loaders have, in C++ too."""
        progress = self._progress.handle
        identity = self._feed.identity(progress.seed(), progress.cursor()[0])
        return progress.state(self._feed.order, *identity)

    def _state(self, gather: bool) -> dict[str, Any]:
        place = self._place_at(*self._progress.handle.cursor())
        return {**json.loads(self._state_json()), **self._feed.save_place(place, gather)}

    def state_dict(self) -> dict[str, Any]:
        """A flat dict of ints and strings that restores any rank on any number of ranks.

        It never communicates.
        """
        return self._state(gather=False)

    def gather_state_dict(self) -> dict[str, Any]:
        """state_dict() for every kind of loader; with lanes on several ranks it is collective."""
        return self._state(gather=True)

    def _plan_load(self, state: Any, global_batch: int = 0) -> Callable[[], None]:
        """Checks a state, and returns the function that loads it, which cannot fail."""
        fields, text = parse_state(state)
        identity = self._feed.identity(self._progress.handle.seed_after(text), fields["epoch"])
        self._progress.handle.check(text, self._feed.order, *identity)
        place = self._feed.load_place(fields)

        def load() -> None:
            self._progress.handle.load(text, global_batch)
            self._place = fields["epoch"], fields["position"], place

        return load

    def load_state_dict(self, state: Mapping[str, Any] | str | bytes) -> None:
        """Takes a state or its JSON. One of another order raises ValueError and changes nothing."""
        self._plan_load(state)()

    def _replay(
        self, who: str, epoch: int, position: int, count: int | None
    ) -> tuple[Leg, int | None]:
        epoch, position = integer(who, "epoch", epoch), integer(who, "position", position, -(2**62))
        if position < 0:
            raise IndexError(f"{who}: position must not be negative; got {position}. Count from 0.")
        # Which lane a position belongs to depends on how the loader is iterated.
        stepped = self._steps_layout if self._options.lanes is not None else None
        seed = self._progress.handle.seed()
        leg = Leg(seed, epoch, position, stepped or self._layout, stepped is not None)
        return leg, optional(who, "count", count)

    def indices_at(self, epoch: int, position: int, count: int | None = None) -> list[Any]:
        """The dataset indices of `count` positions, by default a batch's. The cursor stays."""
        return self._feed.indices_at(*self._replay("indices_at", epoch, position, count))

    def batch_at(self, epoch: int, position: int, count: int | None = None) -> Any:
        """That batch again, augmentation included, from any rank. The cursor stays."""
        batch = self._feed.batch_at(*self._replay("batch_at", epoch, position, count))
        return batch if self.device.type == "cpu" else to_device(batch, self.device)

    def gather_for_metrics(self, value: Any, use_gather_object: bool = False) -> Any:
        """Collective. All ranks' rows for the last batch or step, in order and without padding.

        `value` is a tensor, a list of objects, or a container of those. With `use_gather_object`,
        it is a list with one object for each sample, even if those are tensors.
        """
        if self._group.simulated:
            raise RuntimeError(
                "gather_for_metrics: num_processes and process_index mean no communication. "
                "Prepare the loader without them."
            )
        epoch, even, position, batches = self._last
        samples, real = sum(b.samples for b in batches), sum(b.real for b in batches)
        last = ops._handed(epoch, position, samples, real, even)
        return gather_for_metrics(self._group, last, value, use_gather_object)
