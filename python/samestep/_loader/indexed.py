"""The feed of a map-style dataset."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from functools import partial
from itertools import islice, tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from samestep._group import Group
from samestep._loader.dataset_epoch import DatasetEpoch, Told, WorkerEpoch
from samestep._loader.feed import Feed, Leg
from samestep._loader.fetch import Fetcher, Request
from samestep._loader.fingerprint import fingerprint_of
from samestep._loader.options import Options
from samestep._loader.orders import ComputedOrder, Epoch, Order
from samestep._loader.probe import PROBED, first_sample, probed
from samestep._loader.samples import samples_text
from samestep._loader.skipping import Skipped, Skips, spares_of
from samestep._loader.step import Batch, Delivery
from samestep._loader.workers import Workers, serving_here
from samestep._native import OrderHandle, WitnessHandle, ops
from samestep._rng import Purpose, make_key
from samestep._samplers.layout import ACROSS, Layout
from samestep._warning import Warner

#: The steps that are planned at a time while the epoch's end is not in sight.
_WINDOW = 64
#: In a request, this stands for "digest the first sample" where the samples to probe are counted.
_FIRST_SAMPLE = -1


class _Remarked(NamedTuple):
    """A batch with a probe's warning, or samples that were None or skipped. Others travel bare."""

    value: Any
    warning: str
    has_gaps: bool
    skipped: Skipped


class _Server:
    """Answers a request, what the dataset has been told, and how many samples are to be probed."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.dataset, self.keys, self.fetcher = fetcher.dataset, fetcher.keys, fetcher
        self.epoch = WorkerEpoch(fetcher.dataset)

    def __call__(self, message: tuple[Request, Told, int]) -> Any:
        request, told, probes = message
        if told:
            self.epoch.catch_up(told)
        if probes == _FIRST_SAMPLE:
            return first_sample(self.fetcher, request)
        self.fetcher.saw_gaps, self.fetcher.skipped = False, []
        batch, warning = (
            probed(self.fetcher, request, probes) if probes else (self.fetcher(request), "")
        )
        remarks = warning, self.fetcher.saw_gaps, self.fetcher.skipped
        return _Remarked(batch, *remarks) if any(remarks) else batch


def _plan(epoch: Epoch, layout: Layout, start: int) -> Iterator[tuple[int, int, Any]]:
    """Yields the steps from `start`, as Layout.plan() does, also where there may be no end."""
    # Whether a step is the last depends on the positions of the next, so those must be known too.
    while (
        size := epoch.reach((stop := start + _WINDOW * layout.step_size) + layout.step_size)
    ) is None:
        yield from layout.plan(stop, start, epoch.read)
        start = stop
    yield from layout.plan(size, start, epoch.read)


class IndexedFeed(Feed):
    """Reads each batch's indices from an order, and has the workers fetch them."""

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        options: Options,
        witness: WitnessHandle | None,
        readers: int,
    ) -> None:
        """`readers` is the number of ranks that fetch."""
        self.data = fingerprint_of(loader.dataset)
        self._skips = Skips(options.max_skipped, readers) if options.on_error == "skip" else None
        self.order = order.name
        self._loader, self._order, self._witness, self._warn = loader, order, witness, Warner()
        self._fetcher = Fetcher(loader, options.rng, order.batched)
        self._server = _Server(self._fetcher)
        self._workers = Workers(loader, self._server)
        self.borrows_generators = self._fetcher.keys and self._workers.count == 0
        self._dataset_size = self._size_of_dataset()
        self._dataset_epoch = DatasetEpoch(self._server.epoch, order.name == "sequential")
        #: The epochs that the caller had set on the dataset when the last leg began.
        self._callers_epochs: list[int | None] = []
        #: The number of samples that are still to be probed.
        self._unprobed = PROBED if options.check and self._fetcher.needs_probe() else 0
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

    def compare_data(self, group: Group, seed: int, epoch: int, dispatched: bool) -> None:
        if dispatched:
            return
        indices = self._order.epoch(seed, epoch).read(_span(0, 1))[0]
        request = seed, epoch, 0, indices[:1] if self._fetcher.collates else indices, 0, None
        message = request, self._dataset_epoch.for_workers()[0], _FIRST_SAMPLE
        # A dataset that expects workers may open a file at its first sample, which they must not
        # inherit, or may need its worker_init_fn. So it is asked in a worker too.
        if self._workers.count == 0 or self._fetcher.inert:
            digest = self._server(message)
        else:
            workers = Workers(self._loader, self._server, once=True)
            (digest,) = workers.answer([message], make_key(Purpose.EPOCH, seed, epoch, 0, -1))
        self._warn("data", ops._compare_first_samples(group.name, digest))

    def samples(self, seed: int, epoch: int) -> str:
        if self.data:
            return ""
        if isinstance(self._order, ComputedOrder):
            indices = self._order.live.sampled_indices()
        else:
            # Only the sampler knows which indices the dataset takes.
            own = self._order.epoch(seed, epoch)
            size = own.reach(PROBED)
            spans = (_span(i, 1) for i in range(PROBED if size is None else min(size, PROBED)))
            indices = [index for span in spans for index in own.read(span)[0][:1]]
        return samples_text(self._loader, indices, self._dataset_epoch.for_workers())

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def follow(self, seed: int, epoch: int) -> None:
        self._dataset_epoch.follow(seed, epoch)

    def computed_order(self, who: str) -> OrderHandle:
        order = self._order
        return order.live if isinstance(order, ComputedOrder) else super().computed_order(who)

    def plan_changes(self, changes: str) -> Callable[[], None]:
        if self.order != "mixture":
            return super().plan_changes(changes)
        return partial(setattr, self._order, "live", self.computed_order("").under_changes(changes))

    def check_across(self) -> None:
        super().check_across()
        if self._server.epoch.datasets:
            raise ValueError(ops._across_with_set_epoch())

    def _across(self, leg: Leg, epoch: Epoch) -> tuple[Epoch, int]:
        """Returns the epoch as the leg reads it, and its size if the leg runs across epochs."""
        if leg.layout.tail == ACROSS and isinstance(self._order, ComputedOrder):
            return self._order.across(leg.seed, leg.epoch), epoch.size
        return epoch, 0

    def _begin(self, leg: Leg) -> tuple[Epoch, Told]:
        """Checks the dataset and the order, and returns the leg's epoch and the dataset's."""
        if self._size_of_dataset() != self._dataset_size:
            raise ValueError(
                f"samestep: the dataset must keep its size; it had {self._dataset_size} samples "
                f"when it was prepared, and has {self._size_of_dataset()}. Prepare a new loader."
            )
        epoch = self._order.epoch(leg.seed, leg.epoch, leg.start)
        unseen = epoch is not self._compared
        if self._witness is not None and unseen and (contents := epoch.contents()):
            self._compared = epoch
            if self._witness.differs(f"{leg.seed}/{leg.epoch}", contents):
                self._warn(
                    "sampler",
                    f"samestep: the ranks' samplers give different indices in epoch {leg.epoch}, "
                    "so samples are repeated and lost. Give them the same weights and settings on "
                    "every rank, and make any shuffle depend on set_epoch() alone.",
                )
        told, callers_epochs = self._dataset_epoch.for_workers()
        if callers_epochs != self._callers_epochs:
            # Persistent workers would keep the epoch that the caller had set when they started.
            self._callers_epochs = callers_epochs
            self._workers.restart()
        return epoch, told

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        epoch, told = self._begin(leg)
        (epoch, wrap), skips = self._across(leg, epoch), self._skips
        end, size, unprobed = leg.start, epoch.size, self._unprobed
        # The workers take requests ahead of the loop below, so each needs its own view of the plan.
        plan, ahead = tee(_plan(epoch, leg.layout, leg.start))

        def messages(probes: int) -> Iterator[tuple[Request, Told, int]]:
            seed, number = leg.seed, leg.epoch
            for _, _, parts in ahead:
                for part, indices in parts:
                    spares = spares_of(epoch, part[1], len(indices), wrap) if skips else None
                    yield (seed, number, part[1], indices, wrap, spares), told, probes
                    probes = probes and max(0, probes - len(indices))

        key = make_key(Purpose.EPOCH, leg.seed, leg.epoch, leg.start, -1 - leg.layout.rank)
        collates = self._fetcher.collates
        with closing(self._workers.answer(messages(unprobed), key)) as answers:
            for position, end, parts in plan:
                batches = []
                for (slot, first, length, real), indices in parts:
                    value, gaps = next(answers), False
                    if unprobed:
                        self._unprobed = unprobed = max(0, unprobed - len(indices))
                    if type(value) is _Remarked:
                        value, warning, gaps, skipped = value
                        self._warn("probe", warning)
                        if skips:
                            skips.note(leg.epoch, first, size, indices, skipped, wrap)
                    # Without automatic batching, an index may itself be a list of them.
                    listed = not collates and isinstance(indices[0], list)
                    samples = len(indices[0] if listed else indices)
                    batches.append(
                        Batch(
                            slot, first, samples, samples if real == length else real, value, gaps
                        )
                    )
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
        with self._order.replayed(leg.seed, leg.epoch, leg.start) as epoch:
            whole = epoch.size >= 0
        # A replay must end before the caller gets a batch, so an epoch that may be endless takes
        # many. Each reads the sampler from its start, and is twice as long to keep that cheap.
        start, count = leg.start, 1024
        while True:
            steps: Iterable[tuple[int, int, Any]] = _plan(epoch, leg.layout, start)
            if not whole:
                with self._order.replayed(leg.seed, leg.epoch, start) as epoch:
                    steps = list(islice(_plan(epoch, leg.layout, start), count))
            before = start
            for _, start, parts in steps:  # noqa: B007
                yield from (indices for _, indices in parts)
            if whole or start == before:
                return
            count *= 2

    def _replay(self, who: str, leg: Leg, count: int | None) -> tuple[Request, int]:
        """Returns the request for some positions from `leg.start`, and the size of their epoch."""
        wanted = count or leg.layout.batch_size
        with self._order.replayed(leg.seed, leg.epoch, leg.start) as epoch:
            size = epoch.reach(leg.start + wanted) or leg.start + wanted
            found = leg.layout.handle().count_replay(who, size, leg.start, wanted)
            epoch, wrap = self._across(leg, epoch)
            indices = epoch.read(_span(leg.start, found))[0]
            fetches = self._skips and who == "batch_at"
            spares = spares_of(epoch, leg.start, found, wrap) if fetches else None
            return (leg.seed, leg.epoch, leg.start, indices, wrap, spares), size

    def indices_at(self, leg: Leg, count: int | None) -> list[Any]:
        return self._replay("indices_at", leg, count)[0][3]

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        request, size = self._replay("batch_at", leg, count)
        self._fetcher.skipped = []
        with self._dataset_epoch.replaying(leg.seed, leg.epoch), serving_here(self._server):
            batch = self._fetcher(request)
        if self._skips:
            skipped = self._fetcher.skipped
            self._skips.note(
                leg.epoch, leg.start, size, request[3], skipped, request[4], replay=True
            )
        return batch


def _span(position: int, length: int) -> torch.Tensor:
    return torch.tensor([[position, length]], device="cpu")
