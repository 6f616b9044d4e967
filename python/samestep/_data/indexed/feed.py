"""The feed of a map-style dataset."""

from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from samestep._data.indexed.attribute_watch import AttributeWatch
from samestep._data.indexed.dataset_epoch import DatasetEpoch, GivenEpochs, WorkerEpoch
from samestep._data.indexed.fetch import Fetcher, Request
from samestep._data.indexed.orders import ComputedOrder, Epoch, Order
from samestep._data.indexed.probe import PROBED, Prober, probe
from samestep._data.indexed.skipping import Skipped, note_skipped, spares_of
from samestep._data.indexed.user_order import UserOrder
from samestep._data.loader.feed import Feed, Leg
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.options import Options
from samestep._data.loader.step import Batch, Delivery
from samestep._data.loader.workers import Workers, serving_here
from samestep._data.text.token_files import fingerprint_of
from samestep._distributed.group import Group
from samestep._native import DigestComparisonHandle, OrderHandle, ops
from samestep._order.keys import make_key
from samestep._order.layout import ACROSS, Layout

#: The steps that are planned at a time while the epoch's end is not in sight.
_WINDOW = 64


class _BatchWithNotes(NamedTuple):
    """Wraps a batch in which samples were None or were skipped. Any other comes unwrapped."""

    value: Any
    gaps: int
    skipped: Skipped


class _Server:
    """Answers a request, which comes with the epochs that this copy of the dataset must be in."""

    def __init__(self, fetcher: Fetcher, kernels: FetchKernels) -> None:
        self.dataset, self.keys, self.fetcher = fetcher.dataset, fetcher.keys, fetcher
        self.kernels = kernels if fetcher.runs_callers_code() else None
        self.epoch = WorkerEpoch(fetcher.dataset, kernels)

    def __call__(self, message: tuple[Request, GivenEpochs]) -> Any:
        request, told = message
        if told:
            self.epoch.catch_up(told)
        self.fetcher.gaps, self.fetcher.skipped = 0, []
        batch = self.fetcher(request)
        remarks = self.fetcher.gaps, self.fetcher.skipped
        return _BatchWithNotes(batch, *remarks) if any(remarks) else batch


def _plan(epoch: Epoch, layout: Layout, start: int) -> Iterator[tuple[int, int, Any]]:
    """Yields the steps from `start`, as Layout.plan() does, also where there may be no end."""
    # Whether a step is the last depends on the positions of the next, so those must be known too.
    window = _WINDOW * layout.step_size
    while (size := epoch.reach(start + window + layout.step_size)) is None:
        yield from layout.plan(start + window, start, epoch.read)
        start += window
    yield from layout.plan(size, start, epoch.read)


class IndexedFeed(Feed):
    """Reads each batch's indices from an order, and has the workers fetch them."""

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        options: Options,
        comparison: DigestComparisonHandle | None,
        readers: int,
        kernels: FetchKernels,
    ) -> None:
        """`readers` is the number of ranks that fetch."""
        self.data, self.kernels = fingerprint_of(loader.dataset), kernels
        skipping = options["on_error"] == "skip"
        self._skips = ops._skips(options["max_skipped"], readers) if skipping else None
        self.order = order.name
        self._loader, self._order, self._comparison = loader, order, comparison
        self._fetcher = Fetcher(loader, options["rng"], order.batched)
        self._server = _Server(self._fetcher, kernels)
        self._workers = Workers(loader, self._server)
        self._watch = AttributeWatch(loader.dataset, loader.collate_fn)
        self._dataset_size = self._size_of_dataset()
        self._dataset_epoch = DatasetEpoch(self._server.epoch, order.name == "sequential")
        #: The epochs that the caller had set on the dataset when the last leg began.
        self._callers_epochs: list[int | None] = []
        #: The epoch that was last compared with the other ranks'.
        self._compared: Epoch | None = None

    def _size_of_dataset(self) -> int | None:
        """Returns the dataset's size if it must stay the same, and otherwise None.

        An order in C++ is made once, for one size. A sampler of the caller's own is read again in
        each epoch, so it can follow a dataset that grows.
        """
        dataset = self._fetcher.dataset
        fixed = isinstance(self._order, ComputedOrder) and isinstance(dataset, Sized)
        return len(dataset) if fixed else None

    def forget(self) -> None:
        self._workers.restart()
        if isinstance(self._order, UserOrder):
            self._order.forget()

    def size(self, seed: int, epoch: int) -> int:
        return self._order.length(seed, epoch)

    def is_even(self, leg: Leg) -> bool:
        size = self._order.epoch(leg.seed, leg.epoch, leg.start).size
        return super().is_even(leg) if size < 0 else leg.layout.count_steps(size, leg.start)[2]

    def identity(self, seed: int, epoch: int) -> tuple[int, str]:
        found = self._order.epoch(seed, epoch)
        return found.size, found.digest

    def shuffles(self, seed: int, epoch: int) -> bool:
        return self._order.epoch(seed, epoch).shuffled

    def sample(self, seed: int, epoch: int) -> str:
        return self._order.epoch(seed, epoch).contents()

    def probe(self, group: Group, seed: int, epoch: int, dispatched: bool) -> tuple[str, str]:
        return ("", "") if dispatched and group.rank > 0 else self._probe(seed, epoch)

    def sample_digests(self, seed: int, epoch: int) -> str:
        return self._probe(seed, epoch)[0]

    def _probe(self, seed: int, epoch: int) -> tuple[str, str]:
        # Token files have a fingerprint, by which states and ranks know them.
        if self.data and not self._fetcher.runs_callers_code():
            return "", ""
        own = self._order.epoch(seed, epoch)
        size = own.reach(PROBED)
        spans = (_span(i, 1) for i in range(PROBED if size is None else min(size, PROBED)))
        first = [own.read(span)[0] for span in spans]
        # Of a sampler of the caller's own, only it knows which indices the dataset takes.
        indices = [index for position in first for index in position[:1]]
        batch = first[0] if self._order.batched else indices
        if isinstance(self._order, ComputedOrder):
            indices = self._order.live.sampled_indices()
        epochs = self._dataset_epoch.for_workers()
        batch = batch[:PROBED] if self._fetcher.collates else first[0]
        prober = Prober(
            self._loader, self.kernels, self._fetcher.rng, self._order.batched, indices, batch
        )
        return probe(self._loader, prober, *epochs)

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def follow(self, seed: int, epoch: int) -> None:
        with self._watch.ignored():
            self._dataset_epoch.follow(seed, epoch)

    def computed_order(self, who: str) -> OrderHandle:
        order = self._order
        return order.live if isinstance(order, ComputedOrder) else super().computed_order(who)

    def plan_changes(self, changes: str) -> Callable[[], None]:
        if self.order != "mixture":
            return super().plan_changes(changes)
        return partial(self.use_order, self.computed_order("").under_changes(changes))

    def use_order(self, order: OrderHandle) -> None:
        assert isinstance(self._order, ComputedOrder)
        self._order.live = order

    def check_across(self) -> None:
        super().check_across()
        if self._server.epoch.datasets:
            raise ValueError(ops._across_with_set_epoch())

    def _across(self, leg: Leg, epoch: Epoch) -> tuple[Epoch, int]:
        """Returns the epoch as the leg reads it, and its size if the leg runs across epochs."""
        if leg.layout.tail == ACROSS and isinstance(self._order, ComputedOrder):
            return self._order.epoch(leg.seed, leg.epoch, across=True), epoch.size
        return epoch, 0

    def _begin(self, leg: Leg) -> tuple[Epoch, GivenEpochs]:
        """Checks the dataset and the order, and returns the leg's epoch and the dataset's."""
        if self._size_of_dataset() != self._dataset_size:
            raise ValueError(
                f"samestep: the dataset must keep its size; it had {self._dataset_size} samples "
                f"when it was prepared, and has {self._size_of_dataset()}. Prepare a new loader."
            )
        epoch = self._order.epoch(leg.seed, leg.epoch, leg.start)
        unseen = epoch is not self._compared
        if self._comparison is not None and unseen and (contents := epoch.contents()):
            self._compared = epoch
            if self._comparison.differs(f"{leg.seed}/{leg.epoch}", contents):
                raise ValueError(
                    f"samestep: the ranks' samplers give different indices in epoch {leg.epoch}, "
                    "so samples are repeated and lost. Give them the same weights and settings on "
                    "every rank, and make any shuffle depend on set_epoch() alone, or accept this "
                    "with check=False."
                )
        told, callers_epochs = self._dataset_epoch.for_workers()
        changed = self._workers.count > 0 and self._watch.take()
        if changed or callers_epochs != self._callers_epochs:
            # Persistent workers would keep the dataset as it was when they started.
            self._callers_epochs = callers_epochs
            self._workers.restart()
        return epoch, told

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        has_workers = self._workers.count > 0
        while True:
            with closing(self._deliver(leg)) as deliveries:
                for delivery in deliveries:
                    yield delivery
                    # What the workers have fetched ahead would lack a change to the dataset.
                    if has_workers and not delivery.ended and self._watch.take():
                        break
                else:
                    return
            self._workers.restart()
            leg = leg._replace(start=delivery.end)

    def _deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        epoch, told = self._begin(leg)
        (epoch, wrap), skips = self._across(leg, epoch), self._skips is not None
        end, size = leg.start, epoch.size
        # The workers take requests ahead of the loop below, so each needs its own view of the plan.
        plan, ahead = tee(_plan(epoch, leg.layout, leg.start))

        def messages() -> Iterator[tuple[Request, GivenEpochs]]:
            seed, number = leg.seed, leg.epoch
            for _, _, parts in ahead:
                for (_, first, _, _), indices in parts:
                    spares = spares_of(epoch, number, first, len(indices), wrap) if skips else None
                    yield (seed, number, first, indices, wrap, spares), told

        key = make_key("workers", leg.seed, leg.epoch, leg.start, -leg.layout.rank)
        collates = self._fetcher.collates
        with closing(self._workers.answer(messages(), key)) as answers:
            for position, end, parts in plan:
                batches = []
                for (slot, first, length, real), indices in parts:
                    value, gaps = next(answers), 0
                    if type(value) is _BatchWithNotes:
                        value, gaps, skipped = value
                        if self._skips is not None:
                            request = leg.seed, leg.epoch, first, indices, wrap, None
                            note_skipped(self._skips, request, skipped, size, replay=False)
                    # Without automatic batching, an index may itself be a list of them.
                    listed = not collates and isinstance(indices[0], list)
                    samples = len(indices[0] if listed else indices)
                    real = samples if real == length else real
                    batches.append(Batch(slot, first, samples, real, value, gaps))
                if size < 0:
                    epoch.release(position)
                    size = epoch.reach(end) or -1
                yield Delivery(position, end, end >= size >= 0, batches)
        # If no step reached the epoch's end, because none was left or drop_last dropped it, an
        # empty delivery must still move the cursor there.
        size = epoch.reach(end) or end
        if end < size or leg.start == size:
            yield Delivery(end, size, True, None)

    def own_batches(self, leg: Leg) -> Iterator[list[Any]]:
        """Yields the indices of this rank's batches from `leg.start`, and disturbs no pass."""
        epoch = self._order.replayed(leg.seed, leg.epoch, leg.start)
        for position, _, parts in _plan(epoch, leg.layout, leg.start):
            yield from (indices for _, indices in parts)
            if epoch.size < 0:
                epoch.release(position)

    def _replay(self, who: str, leg: Leg, count: int | None) -> tuple[Request, int]:
        """Returns the request for some positions from `leg.start`, and the size of their epoch."""
        wanted = count or leg.layout.batch_size
        epoch = self._order.replayed(leg.seed, leg.epoch, leg.start)
        size = epoch.reach(leg.start + wanted) or leg.start + wanted
        found = ops._replay_count(leg.layout, who, size, leg.start, wanted)
        epoch, wrap = self._across(leg, epoch)
        indices = epoch.read(_span(leg.start, found))[0]
        fetches = self._skips is not None and who == "batch_at"
        spares = spares_of(epoch, leg.epoch, leg.start, found, wrap) if fetches else None
        return (leg.seed, leg.epoch, leg.start, indices, wrap, spares), size

    def indices_at(self, leg: Leg, count: int | None) -> list[Any]:
        return self._replay("indices_at", leg, count)[0][3]

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        request, size = self._replay("batch_at", leg, count)
        self._fetcher.skipped = []
        in_its_epoch = self._dataset_epoch.replaying(leg.seed, leg.epoch)
        with self._watch.ignored(), in_its_epoch, serving_here(self._server):
            batch = self._fetcher(request)
        if self._skips is not None:
            note_skipped(self._skips, request, self._fetcher.skipped, size, replay=True)
        return batch


def _span(position: int, length: int) -> torch.Tensor:
    return torch.tensor([[position, length]], device="cpu")
