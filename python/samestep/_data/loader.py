"""The prepared loader: a cursor over a feed."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from samestep._checks import integer
from samestep._data.dispatch import dispatched
from samestep._data.feed import Feed, Pass
from samestep._data.layout import Layout, Rules
from samestep._data.metrics import gather_for_metrics
from samestep._data.options import Options
from samestep._data.state import checked
from samestep._data.step import Batch, Delivery, Step, Steps
from samestep._group import Ranks
from samestep._native import classes, ops
from samestep._nested import to_device
from samestep._rng import Purpose, key_caller, make_key
from samestep._trace import hooks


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
        ranks: Ranks,
        seed: int,
        explicit_seed: bool,
    ) -> None:
        # Not DataLoader's own constructor, whose checks would refuse a finished loader's settings.
        vars(self).update(vars(loader), _iterator=None)
        self.device = options.device
        self._feed, self._rules, self._options, self._ranks = feed, rules, options, ranks
        self._seed, self._explicit_seed = seed, explicit_seed
        self._layout = rules.layout("prepare")
        self._steps_layout: Layout | None = None
        self._core = classes._Cursor()
        #: A move that C++ has not heard of yet. It is told when asked, not once for each batch.
        self._moved: tuple[int, int, bool] | None = None
        #: Replaced whenever the cursor is moved, so that a pass can tell that it was not by itself.
        self._mover = object()
        self._mark: tuple[int, int, Any] | None = None
        self._last: tuple[int, bool, int, list[Batch]] | None = None
        self._global_batch = 0
        self._saved_global_batch = 0

    def _cursor(self) -> Any:
        if self._moved is not None:
            self._core.move(*self._moved, False)
            self._moved = None
        return self._core

    def _mark_at(self, epoch: int, position: int) -> Any:
        return self._mark[2] if self._mark and self._mark[:2] == (epoch, position) else None

    @property
    def epoch(self) -> int:
        """The next batch's epoch."""
        return int(self._cursor().next()[0])

    @property
    def position(self) -> int:
        """The next batch's position, counted over all ranks."""
        return int(self._cursor().next()[1])

    def set_epoch(self, epoch: int) -> None:
        """Starts `epoch` from 0. A state just loaded keeps its position in its own epoch."""
        epoch = integer("set_epoch", "epoch", epoch)
        self._cursor().set_epoch(epoch)
        self._mover = object()
        self._feed.set_epoch(epoch)

    def _size(self) -> int:
        return self._feed.size(self._seed, self.epoch)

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
        if global_batch_size is None:
            layout = self._rules.layout(
                "steps", None, integer("steps", "micro_batches", micro_batches, 1)
            )
        elif self._rules.batched and self._options.lanes is None:
            raise ValueError(
                f"steps: a batch sampler has no global batch size; got {global_batch_size}. Call "
                "steps(micro_batches=S)."
            )
        else:
            # Lanes count batches, yet theirs have one size.
            by_samples = self._rules._replace(batch_size=self.batch_size or 1, batched=False)
            rules = by_samples if self._rules.batched else self._rules
            slots = rules.layout(
                "steps", integer("steps", "global_batch_size", global_batch_size, 1)
            ).slots
            layout = self._rules.layout("steps", None, slots)
        self._feed.check_steps(layout)
        self._steps_layout = layout
        return Steps(self, layout)

    def _deliveries(self, run: Pass) -> Generator[Delivery, None, None]:
        if self._options.dispatch_batches:
            return dispatched(self._feed, run, self._ranks, self._options.slice_fn)
        return self._feed.deliver(run)

    def _pass(self, layout: Layout, steps: bool) -> Iterator[Any]:
        saved, self._saved_global_batch, self._global_batch = (
            self._saved_global_batch,
            0,
            layout.step_size,
        )
        if saved not in (0, layout.step_size):
            warnings.warn(
                ops._changed_setting("global batch", str(saved), str(layout.step_size)),
                stacklevel=2,
            )
        if not self._cursor().begin_pass(self._feed.rewinds and not steps):
            return
        epoch, start, _ = self._core.next()
        own_epoch = epoch
        while epoch == own_epoch:
            run = Pass(self._seed, epoch, start, layout, steps, self._mark_at(epoch, start))
            even = steps or layout.ranks == 1 or self._feed.is_even(run)
            self._mover = mover = object()
            with closing(self._deliveries(run)) as deliveries:
                for position, end, ended, batches, mark in deliveries:
                    handed = batches is not None and (steps or len(batches) > 0)
                    if handed:
                        assert batches is not None
                        item = self._hand_out(run, position, batches)
                        self._last = epoch, even, position, batches
                    self._moved = epoch, end, ended
                    self._mark = epoch, end, mark
                    if handed:
                        yield item
                    if ended:
                        return
                    if self._mover is not mover:
                        break
            # Someone else moved the cursor. What was fetched ahead would repeat or skip samples.
            epoch, start, _ = self._cursor().next()

    def _hand_out(self, run: Pass, position: int, batches: list[Batch]) -> Any:
        if hooks.traces:
            hooks.batch([batch.value for batch in batches], [run.epoch, position])
        if self.device.type != "cpu":
            batches = [
                batch._replace(value=to_device(batch.value, self.device)) for batch in batches
            ]
        if self._options.seed_steps:
            place = (position, 1) if run.steps else (batches[0].position, 0)
            key_caller(self.device, make_key(Purpose.STEP, run.seed, run.epoch, *place))
        return (
            Step(run.seed, run.epoch, position, run.layout, batches)
            if run.steps
            else batches[0].value
        )

    def _state(self, gather: bool) -> dict[str, Any]:
        epoch, position, ended = self._cursor().place()
        state = {
            "version": 1,
            "epoch": epoch,
            "position": position,
            "size": 0,
            "seed": str(self._seed),
        }
        state.update(self._feed.identity(self._seed, epoch))
        if ended:
            state["size"] = position
        return {**state, **self._feed.save_mark(self._mark_at(epoch, position), gather)}

    def state_dict(self) -> dict[str, Any]:
        """A flat dict of ints and strings that restores any rank on any number of ranks.

        It never communicates.
        """
        return self._state(gather=False)

    def gather_state_dict(self) -> dict[str, Any]:
        """state_dict() for every kind of loader; with lanes on several ranks it is collective."""
        return self._state(gather=True)

    def _check_state(self, state: Any) -> tuple[dict[str, Any], Any]:
        state = checked(state)
        seed = self._seed if self._explicit_seed else int(state["seed"])
        own = {"version": 1, "epoch": 0, "position": 0, "seed": str(seed)}
        own.update(self._feed.identity(seed, state["epoch"]))
        if own["size"] == -1 and own["order"] == state["order"]:
            own["size"] = state["size"]
        return checked(state, own, self._explicit_seed), self._feed.load_mark(state)

    def load_state_dict(self, state: Mapping[str, Any] | str | bytes) -> None:
        """Takes a state or its JSON. One of another order raises ValueError and changes nothing."""
        self._resume(state, 0)

    def _resume(self, state: Any, global_batch: int) -> None:
        state, mark = self._check_state(state)
        epoch, position = state["epoch"], state["position"]
        self._cursor().move(epoch, position, position == state["size"], True)
        self._seed, self._mark, self._mover = int(state["seed"]), (epoch, position, mark), object()
        self._global_batch = self._saved_global_batch = global_batch

    def _replay(
        self, who: str, epoch: int, position: int, count: int | None
    ) -> tuple[Pass, int | None]:
        epoch, position = integer(who, "epoch", epoch), integer(who, "position", position, -(2**62))
        if position < 0:
            raise IndexError(f"{who}: position must not be negative; got {position}. Count from 0.")
        # Which lane a position belongs to depends on how the loader is iterated.
        stepped = self._steps_layout if self._options.lanes is not None else None
        run = Pass(self._seed, epoch, position, stepped or self._layout, stepped is not None)
        return run, None if count is None else integer(who, "count", count, 1)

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
        if self._ranks.group is None and self._ranks.size > 1:
            raise RuntimeError(
                "gather_for_metrics: num_processes and process_index mean no communication. "
                "Prepare the loader without them."
            )
        last = []
        if self._last is not None:
            epoch, even, position, batches = self._last
            last = [
                epoch,
                position,
                sum(b.samples for b in batches),
                sum(b.real for b in batches),
                int(even),
            ]
        return gather_for_metrics(self._ranks, last, value, use_gather_object)
