"""The feed of a stream that every rank and worker reads whole. Its positions count rows."""

import json
from collections.abc import Generator, Sized
from contextlib import closing
from functools import partial
from itertools import count as count_from
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from samestep._base.nested import digest_text
from samestep._data.loader.feed import Feed, Leg
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.options import Options
from samestep._data.loader.step import Batch, Delivery, count_gaps
from samestep._data.loader.workers import Workers, serving_here
from samestep._data.streams.place import Place, parse_places, place_from
from samestep._data.streams.repeat_check import FIRST_ROWS, HAS_MEMORY, REMEDY
from samestep._data.streams.running_digest import as_text
from samestep._data.streams.server import StreamServer
from samestep._data.streams.split import SPLIT, splits_itself
from samestep._distributed.group import Group
from samestep._foreign.datasets import is_stream
from samestep._native import DigestComparisonHandle, ops
from samestep._order.keys import make_key
from samestep._order.state import damaged


class _Answer(NamedTuple):
    #: The digest of the step's first row, and the running digest before it, in this reading.
    first: str
    before: str
    delivery: Delivery
    #: Whether the stream has turned out to give other rows when an epoch is read again.
    remembers: bool = False


class _Server(StreamServer):
    """Reads all rows of a step, and collates only this rank's batches."""

    def __call__(self, request: tuple[Leg, int]) -> _Answer:
        leg, position = request
        layout, seed, epoch = leg.layout, leg.seed, leg.epoch
        reader = self.reader(seed, epoch, leg.place, position, layout.step_size)
        first, before = reader.next_digest(), as_text(reader.digest)
        rows = reader.take(layout.step_size)
        place = reader.place()
        end = reader.position
        if not rows or layout.count_steps(end, position)[0] == 0:
            return _Answer(first, before, Delivery(position, end, True, None))
        # A layout in which a single row makes no step is one with drop_last.
        drops = layout.count_steps(1)[0] == 0
        ended = not reader.has(layout.step_size if drops else 1)
        parts = layout.parts(position, end)
        padding = max((part.position + part.length - end for part in parts), default=0)
        if padding > 0:
            # Padding comes from the epoch's start. A stream that can be read only once yields
            # nothing when it is opened again, so this step's own rows are repeated instead.
            head = (position > 0 and self.open_aside(seed, epoch).take(padding)) or rows
            rows = rows + [head[i % len(head)] for i in range(padding)]
        batches = []
        for part in parts:
            own = rows[part.position - position :][: part.length]
            gaps = count_gaps(own)
            batches.append(Batch(*part, self.collate(own, seed, epoch, part.position), gaps))
        # With drop_last, the last step must move the cursor past the dropped rows to the epoch's
        # end.
        end += len(reader.peek(layout.step_size)) if ended else 0
        delivery = Delivery(position, end, ended, batches, place)
        if ended:
            self.repeat_check.end_epoch(self)
        return _Answer(first, before, delivery, self.repeat_check.remembers)


class StreamFeed(Feed):
    """Has every rank and worker read the whole stream, and keep only its own steps and batches."""

    order = "stream"

    def __init__(
        self,
        loader: DataLoader[Any],
        options: Options,
        comparison: DigestComparisonHandle | None,
        kernels: FetchKernels,
    ) -> None:
        self.kernels = kernels
        self._server = _Server(loader, options, kernels)
        self._workers = Workers(loader, self._server, stream=True)
        self._stream: Any = loader.dataset
        self._comparison = comparison
        #: Whether the stream has been found to change as it is read.
        self._remembers = False
        #: The epoch that the stream was last given on the caller's behalf.
        self._epoch = 0
        #: For each seed and epoch, the place after its first step, by which a replay is verified.
        self._starts: dict[tuple[int, int], Place] = {}

    def forget(self) -> None:
        self._workers.restart()
        self._server.forget()
        self._starts = {}

    def size(self, seed: int, epoch: int) -> int:
        if not isinstance(self._stream, Sized):
            raise TypeError(
                "len: this stream does not know its length. Give it __len__, or count steps."
            )
        return len(self._stream)

    def sample(self, seed: int, epoch: int) -> str:
        with serving_here(self._server):
            rows = self._server.reader(seed, epoch, Place(), 0, 0).peek(FIRST_ROWS)
            return digest_text(rows) if rows else ""

    def probe(self, group: Group, seed: int, epoch: int, dispatched: bool) -> tuple[str, str]:
        first_rows = partial(self.sample, seed, epoch)
        several = dispatched and group.process_group is not None
        return "", SPLIT if several and splits_itself(group, self._stream, first_rows) else ""

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def _check(self, leg: Leg, expected: Place, answer: _Answer) -> None:
        """Compares a step with the last one, which ended at `expected`, and with other ranks'."""
        position, end, ended, _, place = answer.delivery
        where = f"{end} of epoch {leg.epoch}"
        # Consecutive steps may come from different workers, each with its own reading. Unless a
        # step starts with the row that followed the last one, rows would be repeated or lost.
        if expected.next not in ("", answer.first):
            raise ValueError(
                "samestep: the stream must yield the same rows every time it is read; row "
                f"{position} of epoch {leg.epoch} differs between readings. Seed its shuffle, or "
                "use num_workers=0."
            )
        if end == 0:
            raise ValueError(
                f"samestep: the stream has no row in epoch {leg.epoch}. Check its files, and that "
                "__iter__ starts again each time."
            )
        if answer.before and expected.digest not in ("", answer.before):
            raise ValueError(
                f"samestep: two workers read different rows before row {where}, so the batches "
                f"depend on num_workers. {REMEDY}"
            )
        self._remembers |= answer.remembers
        if self._comparison is None or place is None or not place.digest:
            return
        if ops._comparison_is_due(end // leg.layout.step_size, ended):
            point = f"{leg.seed}/{leg.epoch}/{'end' if ended else end}"
            if self._comparison.differs(point, f"{end} {place.digest}"):
                raise ValueError(
                    f"samestep: the ranks have read different rows by row {where}, so rows are "
                    f"repeated and lost. Every rank must get the whole stream. {REMEDY}"
                )

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        # A pass that only goes on in the first reading is still right.
        if self._remembers and (leg.start == 0 or leg.epoch != self._epoch):
            raise ValueError(HAS_MEMORY)
        leg = leg._replace(place=leg.place or Place(leg.start))
        self.set_epoch(leg.epoch)
        requests = ((leg, position) for position in count_from(leg.start, leg.layout.step_size))
        key = make_key("workers", leg.seed, leg.epoch, leg.start)
        expected = leg.place
        with closing(self._workers.answer(requests, key)) as answers:
            for answer in answers:
                self._check(leg, expected, answer)
                delivery = answer.delivery
                if delivery.position == 0 and delivery.place is not None:
                    self._starts[leg.seed, leg.epoch] = delivery.place
                if delivery.ended and leg.start == 0:
                    self._server.repeat_check.enabled = False
                yield delivery
                if delivery.ended:
                    return
                expected = delivery.place

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        start = self._starts.get((leg.seed, leg.epoch), Place())
        with serving_here(self._server):
            reader = self._server.open_aside(leg.seed, leg.epoch)
            try:
                if start.digest and as_text(reader.digest_after(start.rows)) != start.digest:
                    raise ValueError(
                        f"batch_at: the stream gives other rows for epoch {leg.epoch} than it "
                        f"did. {REMEDY}"
                    )
                reader.skip_to(leg.start)
                rows = reader.take(count or leg.layout.batch_size)
            finally:
                # `datasets` keeps the epoch in memory that it shares with the workers' copies.
                if is_stream(self._stream):
                    self._stream.set_epoch(self._epoch)
            if not rows:
                raise IndexError(
                    f"batch_at: the stream has {reader.position} rows; got position {leg.start}. "
                    "Pass a position within the epoch."
                )
            return self._server.collate(rows, leg.seed, leg.epoch, leg.start)

    def save_place(self, place: Any, gather: bool) -> dict[str, Any]:
        return {"place": json.dumps(place)}

    def load_place(self, state: dict[str, Any]) -> Any:
        fields = parse_places(state, "place")
        if fields is None or state["position"] == state["size"]:
            return None
        place = place_from(fields)
        if place.rows != state["position"]:
            raise damaged(f"its position is {state['position']}, and its place is row {place.rows}")
        return place
