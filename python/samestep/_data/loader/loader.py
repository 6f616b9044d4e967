"""The prepared loader: a cursor over a feed."""

import json
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._base.checks import flag, integer, optional
from samestep._base.generators import key_caller
from samestep._base.nested import to_device
from samestep._base.warning import warn
from samestep._data.loader.dispatch import dispatched
from samestep._data.loader.feed import Feed, Leg
from samestep._data.loader.metrics import gather_for_metrics, real_rows
from samestep._data.loader.options import Options
from samestep._data.loader.steerable import Steerable
from samestep._data.loader.step import Batch, Delivery, Step, Steps
from samestep._determinism.trace.hooks import trace_hooks
from samestep._distributed.group import Group
from samestep._distributed.signals import Gate
from samestep._foreign.accelerate import active_in_accelerate
from samestep._foreign.dcp import prepare_for_dcp
from samestep._native import Identity, PassHandle, ops
from samestep._order.keys import make_key
from samestep._order.layout import ACROSS, Layout, Rules
from samestep._order.progress import Progress, Reached
from samestep._order.state import parse_state

_AHEAD = (
    "samestep: this loader's state was taken while another thread is iterating it. Without a "
    "reducer, it counts every batch that has been taken, so a resume skips those not yet trained "
    "on. Iterate on the training thread, and fetch ahead with num_workers."
)


def _no_length() -> int:
    raise TypeError("len: steps across epochs never end. Count them, and leave the loop yourself.")


class PreparedLoader(Steerable, DataLoader[Any]):
    """A DataLoader that yields this rank's batches, from a cursor that is equal on all ranks.

    Get one from `prepare`; the constructor is private. It has the settings of the loader that it
    was made from, such as `dataset` and `batch_size`.

    The cursor counts what was handed out, never what was fetched ahead. A pass goes from the cursor
    to the end of the epoch, so `break` repeats nothing, and `next(iter(loader))` consumes a batch:
    use `batch_at` to look at one. The exception is for evaluation: plain iteration over an
    unshuffled dataset starts each pass at 0, unless a state was just loaded. And when `zip` has
    come to the end of one loader, the epoch of the others ends too.

    Attributes:
        device: The device that batches are moved to.
        end_of_dataloader: Whether the batch or step that was handed out last ends its epoch.
        use_stateful_dataloader: True, so that an Accelerator that was given this loader saves its
            state.

    Example:
        >>> loader = samestep.prepare(DataLoader(range(10), batch_size=4, shuffle=True), seed=0)
        >>> first = next(iter(loader))
        >>> loader.epoch, loader.position
        (0, 4)
        >>> [len(batch) for batch in loader]
        [4, 2]
        >>> loader.epoch, loader.position
        (1, 0)
    """

    #: Tells accelerate not to shard it again.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(
        self,
        loader: DataLoader[Any],
        feed: Feed,
        rules: Rules,
        options: Options,
        group: Group,
        progress: Progress,
        gate: Gate,
        remake: tuple[Callable[..., Any], tuple[Any, ...]],
    ) -> None:
        # Copy the settings instead of calling DataLoader's constructor. A finished loader has both
        # a batch_sampler and a batch_size, for example, which the constructor refuses together.
        # A subclass may have attributes, such as `steps`, that would hide this class's methods.
        own = {*vars(PreparedLoader), *vars(Steerable)}
        vars(self).update({key: item for key, item in vars(loader).items() if key not in own})
        self._iterator = None
        self.device, self.end_of_dataloader = torch.device(options["device"] or "cpu"), False
        #: The positions of the epoch's last step, once that has been handed out.
        self._tail = 0
        self._feed, self._rules, self._options, self._group = feed, rules, options, group
        self._progress = progress
        #: A function and its arguments, which make another loader like this one, at its start.
        self._remake = remake
        #: The thread of the pass that is open, if any.
        self._iterating: threading.Thread | None = None
        self._has_warned_of_thread = False
        self._layout = Layout(*ops._loader_layout(rules))
        #: The layout of the last steps() call, which batch_at() needs for lanes.
        self._steps_layout: Layout | None = None
        #: Makes signal handlers wait during steps. None where a framework's adapter does that.
        self._gate: Gate | None = gate
        #: An epoch and a position, and the place where the stream stood at that cursor. The one
        #: before is kept too, because a state goes back there if the step in between fails.
        self._place: tuple[int, int, Any] | None = None
        self._place_before: tuple[int, int, Any] | None = None
        #: What gather_for_metrics() needs of the last step: its epoch, whether its leg gives all
        #: ranks equally many batches, its position and its batches.
        self._last: tuple[int, bool, int, list[Batch]] = (-1, True, -1, [])

    def _place_at(self, epoch: int, position: int) -> Any:
        """Returns the stream's place at this cursor, or None if the known ones are for others."""
        trained = self._progress.trained
        lagging = trained and (*trained.cursor, trained.place)
        known = filter(None, (self._place, self._place_before, lagging))
        return next((place[2] for place in known if place[:2] == (epoch, position)), None)

    @property
    def epoch(self) -> int:
        """The next batch's epoch. It rises as soon as an epoch's last batch is handed out.

        After loading a state that was taken inside the loop, on an epoch's last batch, it is still
        that epoch. Its next pass is empty, so the code after the loop runs as it would have.
        """
        return self._progress.handle.shown()[0]

    @property
    def position(self) -> int:
        """The position at which the next step starts. It is equal on all ranks.

        It counts samples, or whole batches with lanes or with a batch sampler other than a plain
        BatchSampler.
        """
        return self._progress.handle.shown()[1]

    @property
    def total_batch_size(self) -> int | None:
        """The samples of all ranks' batches together; None if a batch sampler decides."""
        if self._rules.batched:
            return None
        return self._layout.step_size * (self._rules.batch_size if self._rules.lanes else 1)

    @property
    def remainder(self) -> int:
        """How many of all ranks' samples in the epoch's last batches are no padding.

        It is 0 if those batches are full, and -1 under `drop_last` or while it is not known.
        """
        if self.end_of_dataloader:
            samples = sum(batch.samples for batch in self._last[3])
            return real_rows(self._rules, self._layout, self._tail, samples) if self._tail else -1
        if self._feed.order == "stream" or self._rules.batched or self._rules.lanes:
            return -1
        try:
            left = self._size() - self._progress.handle.next()[1]
            return real_rows(self._rules, self._layout, left, 0)
        except TypeError:
            return -1

    def set_epoch(self, epoch: int) -> None:
        """Moves the cursor to the start of an epoch. Call it alike on every rank.

        A loop does not need it, since a finished pass moves on to the next epoch. Between loading a
        state and the next batch, asking for the state's own epoch keeps the loaded position, so a
        loop that calls this at the top of each epoch still resumes in the middle.
        `loader.sampler.set_epoch()` does the same.

        Args:
            epoch: The epoch, from 0.

        Raises:
            ValueError: If `epoch` is out of range, or comes before that of a state just loaded.
            TypeError: If `epoch` is not an integer.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2, shuffle=True), seed=0)
            >>> loader.set_epoch(3)
            >>> loader.epoch, loader.position
            (3, 0)
        """
        epoch = integer("set_epoch", "epoch", epoch)
        self._progress.handle.set_epoch(epoch)
        self._feed.set_epoch(epoch)
        self._follow()

    def _size(self) -> int:
        return self._feed.size(self._progress.handle.seed(), self._progress.handle.next()[0])

    def __len__(self) -> int:
        """Returns how many batches a whole epoch gives this rank, wherever the cursor stands.

        Raises:
            TypeError: For lanes, and for a stream without a `len()`.
        """
        return self._layout.count_steps(self._size())[1]

    def __bool__(self) -> bool:
        # Without this method, `if loader:` would call len(), which raises for many streams.
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Starts a pass over this rank's batches. Collective with lanes or `dispatch_batches`.

        If the cursor is moved during the pass, the pass follows it within its epoch, and otherwise
        ends.
        """
        return self._pass(self._layout, steps=False)

    def steps(
        self,
        global_batch_size: int | None = None,
        *,
        micro_batches: int | None = None,
        interleaved: bool = False,
        across_epochs: bool = False,
    ) -> Steps:
        """Cuts the epoch into steps whose micro-batches do not depend on the number of ranks.

        Each micro-batch is one batch of the loader, and each rank takes a contiguous range of a
        step's micro-batches. The number of ranks need not divide their number, and may exceed it.
        Nothing is padded: the last step is short, or dropped under `drop_last`.

        Args:
            global_batch_size: The samples in a step, over all ranks; a multiple of `batch_size`.
            micro_batches: The micro-batches in a step, instead of `global_batch_size`. A batch
                sampler other than a plain BatchSampler needs this form.
            interleaved: Whether micro-batch k goes to rank k mod the number of ranks instead, as a
                sharded model needs. That changes no sample, key or weight. With lanes, batches are
                then sent from the rank that reads them, so they must be picklable.
            across_epochs: Whether a step that reaches the end of an epoch is filled from the next.
                Every step is then whole, and the loop never ends by itself. It needs one of
                samestep's orders, and a dataset without `set_epoch`.

        Returns:
            An iterable of `Step`s for `GradientReducer.backward`. It moves this loader's cursor.

        Raises:
            TypeError: Unless exactly one of the two sizes is given, as an integer.
            ValueError: If the size is out of range or does not suit the batches, if `lanes` does
                not divide the number of micro-batches, if the loader has `split_batches`, or if it
                cannot run across epochs.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(6), batch_size=2))
            >>> for step in loader.steps(global_batch_size=4):
            ...     print(step.position, [batch.tolist() for batch in step.batches])
            0 [[0, 1], [2, 3]]
            4 [[4, 5]]
        """
        if (global_batch_size is None) == (micro_batches is None):
            raise TypeError(
                f"steps: it takes global_batch_size or micro_batches; got {global_batch_size} and "
                f"{micro_batches}. Pass one of them."
            )
        size = optional("steps", "global_batch_size", global_batch_size)
        count = optional("steps", "micro_batches", micro_batches)
        fields = ops._step_layout(self._rules, size, count)[:-1]
        self._steps_layout = layout = Layout(*fields, flag("steps", "interleaved", interleaved))
        if flag("steps", "across_epochs", across_epochs):
            self._feed.check_across()
            return Steps(partial(self._pass, layout._replace(tail=ACROSS), True), _no_length)
        return Steps(partial(self._pass, layout, True), partial(self._count_steps, layout))

    def _count_steps(self, layout: Layout) -> int:
        return layout.resized(self._progress.handle.steered_batch()).count_steps(self._size())[0]

    def _pass(self, layout: Layout, steps: bool) -> Iterator[Any]:
        """Opens a pass at once, so that zip() joins it with the others that it has asked for."""
        next(items := self._items(layout, steps))
        return items

    def _items(self, layout: Layout, steps: bool) -> Iterator[Any]:
        """Yields None once the pass is open, and then its batches or steps.

        csrc/order/pass.h has the rules for the cursor. This adds what only Python has, such as the
        signal handlers that wait while the caller has a step.
        """
        progress, gate = self._progress, self._gate if steps else None
        # A rank's own lanes may be empty. If all are, the lanes raise an error themselves.
        own = progress.open_pass(layout, steps, self._options["check"] and not self._rules.lanes)
        handed, interrupted, dropped = 0, False, False
        try:
            yield None
            self._take_assigned_weights()
            warn(own.note_global_batch())
            with closing(self._legs(own, steps, gate)) as items:
                for item in items:
                    handed += 1
                    last = self.end_of_dataloader and layout.tail != ACROSS
                    yield item
                    if gate is not None:
                        # If a handler raises, the program has yet to run the code after its loop.
                        interrupted = True
                        gate.end_step(last)
                        interrupted = False
        except GeneratorExit:
            dropped = True
            raise
        finally:
            # A pass that is still open at exit ends when torch can no longer call an op.
            if not sys.is_finalizing():
                progress.close_pass(own, steps, handed, interrupted)
                if gate is not None and dropped:
                    _interrupter = gate.open_in_finalizer()
                elif gate is not None:
                    gate.open()

    def _next_leg(self, own: PassHandle, steps: bool) -> Leg | None:
        self._progress.report()
        # Across epochs, a new leg is the only moment at which an epoch begins.
        if Layout(*own.layout()).tail == ACROSS:
            self._take_assigned_weights()
        if (fields := own.next_leg()) is None:
            return None
        seed, epoch, start = fields
        self._feed.follow(seed, epoch)
        return Leg(seed, epoch, start, Layout(*own.layout()), steps, self._place_at(epoch, start))

    def _legs(self, own: PassHandle, steps: bool, gate: Gate | None) -> Generator[Any, None, None]:
        """Yields what the caller gets in each leg of a pass."""
        if (leg := self._next_leg(own, steps)) is None:
            return
        deliver = self._feed.deliver
        if self._options["dispatch_batches"]:
            cut = self._options["slice_fn_for_dispatch"]
            deliver = partial(dispatched, self._feed, group=self._group, slice_fn=cut)
        self.end_of_dataloader, self._iterating = False, threading.current_thread()
        with active_in_accelerate(self), ExitStack() as afterwards:
            afterwards.callback(setattr, self, "_iterating", None)
            while leg is not None:
                even = steps or leg.layout.ranks == 1 or self._feed.is_even(leg)
                with closing(deliver(leg)) as deliveries:
                    for delivery in deliveries:
                        yield from self._take(own, leg, delivery, gate, even)
                        # The loop's body may have moved the cursor, which ends this leg.
                        if delivery.ended or not self._progress.is_owned_by(own):
                            break
                leg = self._next_leg(own, steps)

    def _take(
        self, own: PassHandle, leg: Leg, delivery: Delivery, gate: Gate | None, even: bool
    ) -> list[Any]:
        """Moves the cursor past a delivery, and returns the item for the caller, if it has one."""
        position, end, ended, batches, place = delivery
        progress, across, items = self._progress, leg.layout.tail == ACROSS, []
        # DataLoader checks every assignment in Python, which would cost each batch a microsecond.
        fields = vars(self)
        # A step without a batch for this rank is still handed out in steps(), as backward() is
        # collective. Plain iteration only moves the cursor past it.
        if batches is not None and (leg.steps or batches):
            if gate is not None:
                gate.close()
            items.append(self._hand_out(leg, position, batches))
            fields["_last"] = leg.epoch, even, position, batches

        # The cursor moves before the caller has the item, so that a state taken in the loop's body
        # counts it as done.
        if ended:
            progress.report()
            own.advance(end, True, self._size() if across else 0)
            self._tail = 0 if leg.steps else end - position
            self._follow()
        else:
            progress.advance(own, end)
        fields["_place_before"], fields["_place"] = self._place, (leg.epoch, end, place)
        fields["end_of_dataloader"] = ended

        # Through this, a reducer tells the loader what becomes of the step.
        for step in items if leg.steps else ():
            progress.handed += 1
            cursor = progress.handle.next() if across and ended else (leg.epoch, end)
            thread = threading.get_ident()
            reached = Reached(progress.handed, cursor, ended and not across, place, thread)
            step._loader, step._seeded = (progress, reached), self._options["seed_steps"]
        return items

    def __copy__(self) -> "PreparedLoader":
        """A shallow copy is another handle on this loader, with the same cursor."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is a loader of its own, made anew and moved to this cursor."""
        progress, layout = self._progress.handle, self._steps_layout
        place = self._feed.save_place(self._place_at(*progress.cursor()), gather=False)
        state = {**json.loads(self._state_json()), **place}
        return *self._remake, (state, None, progress.held(), layout and tuple(layout))

    def __setstate__(self, saved: tuple[Any, Any, bool, Any]) -> None:
        # A stored loader may have its state as JSON, with the stream's place beside it.
        state, place, held, layout = saved
        fields, text = parse_state(state)
        place = place if isinstance(state, str) else self._feed.load_place(fields)
        self._steps_layout = layout and Layout(*layout)
        self._progress.handle.set_sample_digests(fields.get("samples", ""))
        self._plan_move(fields, text)(place, 0)
        if not held:
            self._progress.handle.release()

    def _hand_out(self, leg: Leg, position: int, batches: list[Batch]) -> Any:
        """Returns what the caller gets for a step: a Step, or in plain iteration its one batch."""
        # A trace records what the caller gets, and not what was fetched ahead.
        if trace_hooks.traces:
            trace_hooks.batch([batch.value for batch in batches], (leg.epoch, position))
        if self.device.type != "cpu":
            batches = [b._replace(value=to_device(b.value, self.device)) for b in batches]
        if self._options["seed_steps"]:
            # A step is keyed alike on all ranks. A plain batch has the key of its own position, so
            # that the ranks draw differently.
            use = "seeded step" if leg.steps else "micro-batch"
            first = position if leg.steps else batches[0].position
            key_caller(self.device, make_key(use, leg.seed, leg.epoch, first))
        if leg.steps:
            return Step(leg.seed, leg.epoch, position, leg.layout, batches, self.device)
        return batches[0].value

    def _state_json(self) -> str:
        """Returns the state without a stream's place, as JSON. C++ loaders have the same fields."""
        progress = self._progress.handle
        return progress.state(self._identity(progress.seed(), progress.cursor()[0]))

    def _identity(self, seed: int, epoch: int) -> Identity:
        return self._feed.order, *self._feed.identity(seed, epoch), self._feed.data

    def _state(self, gather: bool) -> dict[str, Any]:
        prepare_for_dcp()
        other = self._iterating
        ahead = other not in (None, threading.current_thread()) and self._progress.trained is None
        if ahead and not self._has_warned_of_thread:
            self._has_warned_of_thread = True
            warn(_AHEAD)
        warn(self._progress.handle.partial_step_warning())
        place = self._place_at(*self._progress.handle.cursor())
        return {**json.loads(self._state_json()), **self._feed.save_place(place, gather)}

    def state_dict(self) -> dict[str, Any]:
        """Returns the cursor and what identifies the order. It never communicates.

        Returns:
            A flat dict of ints and strings, which restores any rank on any number of ranks. It
                survives JSON, YAML and `torch.save`. After an epoch's last batch it holds the end
                of that epoch, whereas `epoch` and `position` tell the start of the next. While a
                reducer is in a step, and after it has failed in one until the loop goes on, it
                holds the start of that step.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2, shuffle=True), seed=0)
            >>> batch = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["position"]
            (0, 2)
        """
        return self._state(gather=False)

    def gather_state_dict(self) -> dict[str, Any]:
        """Returns the state, joined from all ranks'. Collective with lanes on several ranks.

        It differs from `state_dict` only just after the ranks have loaded states that each hold
        some of the lanes, as those of loaders with `num_processes` do.

        Returns:
            A state for `load_state_dict`.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2))
            >>> loader.gather_state_dict() == loader.state_dict()
            True
        """
        return self._state(gather=True)

    def _plan_move(self, fields: dict[str, Any], text: str) -> Callable[[Any, int], str | None]:
        """Checks that a state is of this loader's order, and returns the function that goes there.

        That takes the stream's place, and a checkpoint's global batch or 0. It returns any warning.
        """
        seed, own = self._progress.handle.seed_after(text), self._feed.kernels.portable
        # The state decides whose kernels compute the samples, so it is checked with those.
        portable = fields.get("kernels") == "portable"
        self._feed.use_kernels(portable)
        try:
            again = portable != own and self._options["check"] and "samples" in fields
            samples = self._feed.sample_digests(seed, fields["epoch"]) if again else None
            identity = self._identity(seed, fields["epoch"])
            warning = self._progress.handle.check(text, identity, samples)
        finally:
            self._feed.use_kernels(own)
        apply_changes = self._feed.plan_changes(fields.get("changes", ""))

        def move(place: Any, global_batch: int) -> str | None:
            self._progress.handle.load(text, global_batch)
            self._feed.use_kernels(portable)
            apply_changes()
            self._place_before, self._place = None, (fields["epoch"], fields["position"], place)
            self._follow()
            return warning

        return move

    def _plan_load(self, state: Any, global_batch: int = 0) -> Callable[[], str | None]:
        """Checks a state, and returns the function that loads it and returns any warning.

        The two are apart so that a checkpoint can check all its objects before it changes any.
        """
        fields, text = parse_state(state)
        return partial(self._plan_move(fields, text), self._feed.load_place(fields), global_batch)

    def load_state_dict(self, state: Mapping[str, Any] | str | bytes) -> None:
        """Moves the cursor to that of a state. It never communicates: load it on every rank.

        A loader without an explicit seed also takes the state's seed, and any loader takes its
        changes, and the CPU kernels with which its samples were computed.

        Args:
            state: What `state_dict` or `gather_state_dict` gave, on any number of ranks, or its
                JSON text.

        Raises:
            ValueError: If the state is damaged, or is of other data, or of another size, order or
                explicit seed. The cursor then stays.
            TypeError: If `state` is neither a dict nor its JSON.

        Example:
            >>> plain = DataLoader(range(8), batch_size=2, shuffle=True)
            >>> loader, resumed = samestep.prepare(plain, plain, seed=0)
            >>> batch = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> torch.equal(next(iter(resumed)), next(iter(loader)))
            True
        """
        warn(self._plan_load(state)())

    def _replay(
        self, who: str, epoch: int, position: int, count: int | None
    ) -> tuple[Leg, int | None]:
        """Checks the arguments of indices_at() or batch_at(), and returns a leg and the count."""
        epoch, position = integer(who, "epoch", epoch), integer(who, "position", position, -(2**62))
        if position < 0:
            raise IndexError(f"{who}: position must not be negative; got {position}. Count from 0.")
        # Lanes fill positions differently in steps() and in plain iteration. A position does not
        # tell which was used, so assume the last steps() call if there was one.
        stepped = self._steps_layout if self._options["lanes"] is not None else None
        seed = self._progress.handle.seed()
        layout = stepped or self._layout
        if self._progress.handle.across(epoch, position):
            layout = layout._replace(tail=ACROSS)
        leg = Leg(seed, epoch, position, layout, stepped is not None)
        return leg, optional(who, "count", count)

    def indices_at(self, epoch: int, position: int, count: int | None = None) -> list[Any]:
        """Returns the dataset indices at some positions, without fetching or moving the cursor.

        Args:
            epoch: Any epoch, past or future.
            position: The first position. It may belong to any rank.
            count: How many positions; by default, those of one batch.

        Returns:
            The indices, cut short where the epoch ends, unless the run's steps went across epochs
                there. A single batch includes its padding.

        Raises:
            IndexError: If `position` is outside the epoch.
            ValueError: If `epoch` or `count` is out of range.
            TypeError: For a stream, which has no indices, or if an argument is not an integer.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2, shuffle=True), seed=0)
            >>> loader.indices_at(0, 0) == next(iter(loader)).tolist()
            True
        """
        return self._feed.indices_at(*self._replay("indices_at", epoch, position, count))

    def batch_at(self, epoch: int, position: int, count: int | None = None) -> Any:
        """Fetches any batch again, on any rank, without moving the cursor.

        The samples get the keys that they have in a pass, so their augmentation is the same unless
        the loader has `rng=None`. A stream is read from its start up to the batch. With lanes, the
        whole epoch is taken to be iterated as in the last `steps` call, or plainly if there was
        none.

        Args:
            epoch: Any epoch, past or future.
            position: The batch's first position. It may belong to any rank.
            count: How many positions to collate; by default, those of one batch.

        Returns:
            The collated batch, on `device`.

        Raises:
            IndexError: If `position` is outside the epoch, or its lane has ended.
            ValueError: If `epoch` or `count` is out of range, or if `count` is above 1 where a
                position is a whole batch.
            TypeError: If an argument is not an integer.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(8), batch_size=2, shuffle=True), seed=0)
            >>> batches = list(loader)
            >>> torch.equal(loader.batch_at(epoch=0, position=4), batches[2])
            True
        """
        single = self.batch_sampler is None and self._feed.order != "stream"
        if (single or self._rules.batched or self._rules.lanes) and count not in (None, 1):
            raise ValueError(
                f"batch_at: a position here is a whole batch; got count {count}. Leave count out."
            )
        batch = self._feed.batch_at(*self._replay("batch_at", epoch, position, count))
        return batch if self.device.type == "cpu" else to_device(batch, self.device)

    def gather_for_metrics(self, value: Any, use_gather_object: bool = False) -> Any:
        """Gathers all ranks' results for the last batch or step, without padding. Collective.

        Args:
            value: A tensor, an array, a list of objects, or a container of those. A list of tensors
                counts as a container. If the batch is partly padding, each must have one row for
                each sample.
            use_gather_object: Whether `value` is a list with one object for each sample, even if
                those objects are tensors.

        Returns:
            A value of the same structure that holds the rows of all ranks, rank 0's first. A scalar
                becomes one row for each rank.

        Raises:
            ValueError: On every rank, if no batch was handed out yet, if the ranks differ in their
                cursors or in the structure of `value`, if the pass does not give them equally many
                batches, or if a padded batch lacks a row for each sample.
            RuntimeError: If the loader was prepared with `num_processes` above 1.

        Example:
            >>> loader = samestep.prepare(DataLoader(range(5), batch_size=2))
            >>> squares = [loader.gather_for_metrics(batch**2) for batch in loader]
            >>> torch.cat(squares).tolist()
            [0, 1, 4, 9, 16]
        """
        if self._group.simulated:
            raise RuntimeError(
                "gather_for_metrics: num_processes and process_index mean no communication. "
                "Prepare the loader without them."
            )
        epoch, even, position, batches = self._last
        samples, real = sum(b.samples for b in batches), sum(b.real for b in batches)
        handed = epoch, position, samples, real, even
        to_keep = partial(ops._rows_to_keep, handed, self._group.name)
        return gather_for_metrics(self._group, to_keep, value, use_gather_object)
