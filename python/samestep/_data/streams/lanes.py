"""The feed of a stream split into lanes. Its positions count batches, gaps included.

A lane is a fixed share of the stream's files, which one worker of one rank reads. A turn is a
lane's time to supply one batch. A lane that has ended leaves a gap at its turns, so that the other
lanes keep their positions. A round is the stretch after which the sequence of turns repeats: one
step in steps(), and lanes / ranks steps in plain iteration.
"""

import json
import pickle
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count as count_from
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from samestep._base.nested import digest_text
from samestep._data.loader.feed import IN_STEP, Feed, Leg
from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.options import Options
from samestep._data.loader.step import Batch, Delivery, count_gaps
from samestep._data.loader.workers import Workers, serving_here
from samestep._data.streams.place import Place, parse_places, place_from
from samestep._data.streams.repeat_check import HAS_MEMORY
from samestep._data.streams.server import StreamServer
from samestep._distributed.group import Group
from samestep._foreign.datasets import file_names, stage_unfit_for_lanes
from samestep._native import ops
from samestep._order.keys import make_key
from samestep._order.state import damaged

#: Where each lane stands. In a simulated group a rank cannot learn the places of the other ranks'
#: lanes, and has None for them.
Places = tuple[Place | None, ...]


class _Turn(NamedTuple):
    """What a lane supplies at one turn, its place afterwards, and whether it has more batches."""

    #: The number of rows. It is 0 for a gap, whose value is then a filler batch or None.
    samples: int
    value: Any
    place: Place
    more: bool
    #: Whether a lane has turned out to give other rows when it is read again.
    remembers: bool = False
    gaps: int = 0


class _Request(NamedTuple):
    """Asks a worker for some turns of its lanes."""

    seed: int
    epoch: int
    #: For each turn: its lane, the lane's place when the leg began, and its number of turns since.
    turns: list[tuple[int, Place, int]]
    #: Whether a gap gets a filler batch. Plain iteration on several ranks needs one, because a rank
    #: without a batch would miss the collectives in the loop's body.
    fills: bool


class _Server(StreamServer):
    """Reads and collates the batches of the lanes that it is asked for."""

    def __init__(
        self,
        loader: DataLoader[Any],
        options: Options,
        kernels: FetchKernels,
        lanes: int,
        batch_size: int,
    ) -> None:
        super().__init__(loader, options, kernels)
        self._lanes, self._batch_size = lanes, batch_size
        self._least = batch_size if loader.drop_last else 1
        self._filler: list[Any] = []

    def lane_of(self, stream: Any, lane: int) -> Any:
        return stream.shard(num_shards=self._lanes, index=lane)

    def _filler_rows(self, seed: int, epoch: int) -> list[Any]:
        """Returns rows to fill a gap: the last batch read, or else the first that any lane has."""
        for lane in range(self._lanes):
            self._filler = self._filler or self.open_aside(seed, epoch, lane).take(self._batch_size)
        return self._filler

    def _turn(self, request: _Request, lane: int, place: Place, turn: int) -> _Turn:
        """Returns a lane's batch number `turn`, counted from `place`, or a gap if it has ended."""
        seed, epoch, position = request.seed, request.epoch, place.rows + turn * self._batch_size
        if place.next != "end":
            reader = self.reader(seed, epoch, place, position, self._batch_size, lane)
            if reader.position == position and reader.has(self._least):
                self._filler = rows = reader.take(self._batch_size)
                place = reader.place()
                more = reader.has(self._least)
                value = self.collate(list(rows), seed, epoch, position, lane)
                remembers = self.repeat_check.remembers
                return _Turn(len(rows), value, place, more, remembers, count_gaps(rows))
            place = reader.place()
        rows = self._filler_rows(seed, epoch) if request.fills else []
        filler = self.collate(list(rows), seed, epoch, position, lane) if rows else None
        return _Turn(0, filler, place, False)

    def __call__(self, request: _Request) -> list[_Turn]:
        return [self._turn(request, *turn) for turn in request.turns]


def _reach(place: Place | None) -> tuple[int, bool]:
    """Measures how far a place has read, to pick the latest of those known for one lane."""
    return (-1, False) if place is None else (place.rows, bool(place.next))


class LaneFeed(Feed):
    """Reads only this rank's lanes, and agrees with the other ranks on when the epoch ends."""

    order = "lanes"

    def __init__(
        self,
        loader: DataLoader[Any],
        options: Options,
        lanes: int,
        group: Group,
        kernels: FetchKernels,
    ) -> None:
        stream: Any = loader.dataset
        if not (hasattr(stream, "num_shards") and hasattr(stream, "shard")):
            raise TypeError(
                f"prepare: lanes need a stream with num_shards and shard(num_shards, index); got a "
                f"{type(stream).__name__}. Add those, or leave lanes out."
            )
        if stream.num_shards < lanes:
            raise ValueError(
                f"prepare: each lane needs a file of its own; got {stream.num_shards} files and "
                f"{lanes} lanes. Use fewer lanes, split the data into more files (or call its "
                "reshard()), or leave lanes out so that every rank reads the whole stream."
            )
        if options["check"] and lanes > 1 and (stage := stage_unfit_for_lanes(stream)):
            raise ValueError(
                f"prepare: with lanes, {stage} works on each lane alone and not on the whole "
                "stream, so the lanes would yield other rows than the stream does, which may be "
                "held-out ones. Choose the rows by files or with filter(), leave lanes out, or "
                "accept this with check=False."
            )
        self._lanes, self._group, self._stream = lanes, group, stream
        self._batch_size = loader.batch_size or 1
        self.kernels = kernels
        self._server = _Server(loader, options, kernels, lanes, self._batch_size)
        self._workers = Workers(loader, self._server, stream=True)

    def forget(self) -> None:
        self._workers.restart()
        self._server.forget()

    def identity(self, seed: int, epoch: int) -> tuple[int, str]:
        return -1, f"{self._lanes} lanes of {self._stream.num_shards} files"

    def sample(self, seed: int, epoch: int) -> str:
        # Compare file names, not rows: reading rows here would open files of other ranks' lanes.
        return digest_text(file_names(self._stream))

    def is_even(self, leg: Leg) -> bool:
        return True

    def _round(self, leg: Leg) -> list[list[tuple[int, int]]]:
        """Returns this rank's slots and their lanes for each step of a round. All rounds match."""
        length = leg.layout.slots if leg.steps else self._lanes
        starts = range(leg.start, leg.start + length, leg.layout.slots)
        return [ops._lanes_at(leg.layout, self._lanes, leg.steps, start) for start in starts]

    def _turns(
        self, leg: Leg, lanes: list[int], places: list[Place]
    ) -> Generator[_Turn, None, None]:
        """Yields this rank's turns without end. `lanes` has the lane of each turn of one round."""
        workers = max(1, processes := self._workers.count)
        owner = {lane: i % workers for i, lane in enumerate(dict.fromkeys(lanes))}
        each = len(lanes) // len(owner)
        fills = self._group.process_group is not None and not leg.steps

        def request(number: int, turns: list[tuple[int, int]]) -> _Request:
            own = [(lane, places[lane], number * each + i % each) for i, lane in turns]
            return _Request(leg.seed, leg.epoch, own, fills)

        turns = list(enumerate(lanes))
        # Without workers, ask for one turn at a time, so that nothing is read early. With workers,
        # send each exactly one request a round, even an empty one. Requests go to the workers in
        # rotation, so that keeps each lane with the worker that has its reader open.
        shares = [[turn] for turn in turns]
        if processes > 0:
            shares = [[t for t in turns if owner[t[1]] == worker] for worker in range(workers)]
        requests = (request(number, share) for number in count_from() for share in shares)
        key = make_key("workers", leg.seed, leg.epoch, leg.start, -leg.layout.rank)
        with closing(self._workers.answer(requests, key)) as answers:
            while processes == 0:
                yield from next(answers)
            while True:
                ready: list[Iterator[_Turn]] = [iter(next(answers)) for _ in range(workers)]
                yield from (next(ready[owner[lane]]) for lane in lanes)

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        if leg.layout.interleaved and self._group.simulated:
            raise ValueError(
                "steps: interleaved lanes send batches between ranks, and num_processes means no "
                "communication. Prepare the loader without it."
            )
        steps = self._round(leg)
        lanes = [lane for step in steps for _, lane in step]
        known = self._gathered(leg.place or (Place(),) * self._lanes)
        if unknown := [lane for lane in lanes if known[lane] is None]:
            raise ValueError(
                f"samestep: this rank now reads lane {unknown[0]}, whose place its state does not "
                "hold. Load the state of the rank that read it, or one from gather_state_dict()."
            )
        places = list(known)
        if self._group.process_group is None:
            places = [place if lane in lanes else None for lane, place in enumerate(places)]
        more = {lane: (known[lane] or Place()).next != "end" for lane in lanes}
        found = False
        with closing(self._turns(leg, lanes, [place or Place() for place in known])) as turns:
            for number, position in enumerate(count_from(leg.start, leg.layout.slots)):
                batches, moved, remembers = [], {}, False
                for slot, lane in steps[number % len(steps)]:
                    turn = next(turns)
                    # Workers that start later need not probe again.
                    self._server.repeat_check.enabled = False
                    remembers |= turn.remembers
                    moved[lane], more[lane] = turn.place, turn.more
                    if turn.samples or turn.value is not None:
                        # A filler counts as one sample, which is padding.
                        sizes = turn.samples or 1, turn.samples
                        batches.append(Batch(slot, position + slot, *sizes, turn.value, turn.gaps))
                # No rank knows when the others' lanes end. So each says whether it has a real batch
                # in this step and whether more follow, and all skip an empty step or end the epoch
                # together. Each also tells its lanes' places, so that every rank's state is whole.
                own = [any(b.real for b in batches), any(more.values()), list(moved.items())]
                cursor = {"epoch": leg.epoch, "position": position}
                with self._group.failing_together("lanes"):
                    # The lanes of one process share the stream's counter or generator. Which lanes
                    # those are depends on the ranks, so even the first reading is not reproducible.
                    if remembers:
                        raise ValueError(HAS_MEMORY)
                parcels = self._parcels(leg, batches)
                real = going = False
                for text in self._group.agree("lanes", cursor, IN_STEP, json.dumps(own)):
                    has_real, has_more, reached = json.loads(text)
                    real, going = real or has_real, going or has_more
                    for lane, fields in reached:
                        places[lane] = Place(*fields)
                if not (real or going or found or leg.start or self._group.simulated):
                    raise ValueError(
                        f"samestep: the lanes have no row, or with drop_last no batch, in epoch "
                        f"{leg.epoch}. Check the stream's files."
                    )
                found = found or real
                if real or not going:
                    end = position + leg.layout.slots
                    step = self._dealt(batches, parcels) if real else None
                    yield Delivery(position, end, not going, step, tuple(places))
                if not going:
                    return

    def _parcels(self, leg: Leg, batches: list[Batch]) -> list[bytes]:
        """Returns what each rank must get of these batches, or nothing if all ranks keep theirs."""
        rank, ranks = self._group.rank, self._group.size
        if not leg.layout.interleaved or ranks == 1:
            return []
        with self._group.failing_together("lanes"):
            try:
                leaving = [batch for batch in batches if batch.slot % ranks != rank]
                shares = ([b for b in leaving if b.slot % ranks == to] for to in range(ranks))
                return list(map(pickle.dumps, shares))
            except Exception as error:
                raise TypeError(
                    f"steps: interleaved lanes send batches between ranks, and one cannot be "
                    f"pickled: {error}. Collate to tensors and plain values."
                ) from error

    def _dealt(self, batches: list[Batch], parcels: list[bytes]) -> list[Batch]:
        """Sends the parcels, and returns the batches that this rank then has. Collective."""
        if not parcels:
            return batches
        kept = [batch for batch in batches if batch.slot % self._group.size == self._group.rank]
        received = [batch for data in self._group.swap(parcels) for batch in pickle.loads(data)]
        return sorted(kept + received, key=lambda batch: batch.slot)

    def _gathered(self, places: Places) -> Places:
        """Returns the latest place of every lane. Collective.

        The ranks may have loaded states that lack some lanes, or are out of date about them.
        """
        if self._group.process_group is None:
            return places
        # A rank that is in another of samestep's collectives makes this raise before the gather.
        self._group.agree("gather_state_dict", {}, "")
        by_lane = zip(*self._group.gather(places), strict=True)
        return tuple(max(seen, key=_reach) for seen in by_lane)

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        # Lay out a round as a single rank sees it, to find the position's lane and its row there.
        alone = leg.layout._replace(ranks=1, rank=0, slots=leg.layout.slots if leg.steps else 1)
        steps = self._round(leg._replace(layout=alone, start=0))
        lanes = [lane for step in steps for _, lane in step]
        rounds, turn = divmod(leg.start, len(lanes))
        lane = lanes[turn]
        row = (rounds * lanes.count(lane) + lanes[:turn].count(lane)) * self._batch_size
        with serving_here(self._server):
            reader = self._server.open_aside(leg.seed, leg.epoch, lane)
            reader.skip_to(row)
            if not (rows := reader.take(self._batch_size)):
                raise IndexError(
                    f"batch_at: position {leg.start} is a gap, since lane {lane} ends after "
                    f"{reader.position} rows. Pass the position of a batch."
                )
            return self._server.collate(rows, leg.seed, leg.epoch, row, lane)

    def save_place(self, place: Any, gather: bool) -> dict[str, Any]:
        places = place or (Place(),) * self._lanes
        places = self._gathered(places) if gather else places
        return {"places": json.dumps(places)}

    def load_place(self, state: dict[str, Any]) -> Any:
        places = parse_places(state, "places")
        if not isinstance(places, list) or len(places) != self._lanes:
            raise damaged(f"its places must hold {self._lanes} lanes; got {places!r:.80}")
        return tuple(None if fields is None else place_from(fields) for fields in places)
