"""The feed of a stream split into lanes. Its positions count batches, gaps included.

A round gives every lane its turn: a step in steps(), and lanes / ranks steps in plain iteration. A
lane that has ended leaves a gap. Each of a rank's lanes belongs to one worker.
"""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count as count_from
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from samestep._data.feed import Feed, Pass
from samestep._data.hugging_face import file_names
from samestep._data.layout import Layout
from samestep._data.reader import Mark, StreamServer
from samestep._data.step import Batch, Delivery
from samestep._data.stream import mark_from, parse_places
from samestep._data.workers import Workers, serving_here
from samestep._group import Ranks
from samestep._native import ops
from samestep._nested import digest_text
from samestep._rng import Purpose, make_key

#: Where each lane stands. A rank that talks to nobody does not know that of the others' lanes.
Marks = tuple[Mark | None, ...]


class _Turn(NamedTuple):
    lane: int
    #: 0 for a gap, whose value is filler or None.
    samples: int
    value: Any
    mark: Mark
    more: bool


class _Request(NamedTuple):
    seed: int
    epoch: int
    #: The lane of each turn, its mark when the pass began, and its turns since.
    turns: list[tuple[int, Mark, int]]
    fills: bool


class _Server(StreamServer):
    def __init__(
        self, loader: DataLoader[Any], rng: str | None, lanes: int, batch_size: int
    ) -> None:
        super().__init__(loader, rng)
        self._lanes, self._batch_size = lanes, batch_size
        self._least = batch_size if loader.drop_last else 1
        self._filler: list[Any] = []

    def stream(self, lane: int) -> Any:
        return self.dataset.shard(num_shards=self._lanes, index=lane)

    def _filler_rows(self, seed: int, epoch: int) -> list[Any]:
        for lane in range(self._lanes):
            self._filler = self._filler or self.open(seed, epoch, lane).take(self._batch_size)
        return self._filler

    def _turn(self, request: _Request, lane: int, mark: Mark, turn: int) -> _Turn:
        seed, epoch, position = request.seed, request.epoch, mark.rows + turn * self._batch_size
        if mark.next != "end":
            reader = self.reader(seed, epoch, mark, position, lane)
            if reader.position == position and reader.has(self._least):
                self._filler = rows = reader.take(self._batch_size)
                mark = reader.mark()
                more = reader.has(self._least)
                return _Turn(
                    lane,
                    len(rows),
                    self.collate(list(rows), seed, epoch, position, lane),
                    mark,
                    more,
                )
            mark = Mark(reader.position, reader.next_digest())
        rows = self._filler_rows(seed, epoch) if request.fills else []
        return _Turn(
            lane,
            0,
            self.collate(list(rows), seed, epoch, position, lane) if rows else None,
            mark,
            False,
        )

    def __call__(self, request: _Request) -> list[_Turn]:
        return [self._turn(request, *turn) for turn in request.turns]


class LaneFeed(Feed):
    def __init__(
        self, loader: DataLoader[Any], rng: str | None, lanes: int, layout: Layout, ranks: Ranks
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
        ops._lanes_at(layout, lanes, False, 0)
        self._lanes, self._ranks, self._stream = lanes, ranks, stream
        self._batch_size = loader.batch_size or 1
        self._server = _Server(loader, rng, lanes, self._batch_size)
        self._workers = Workers(loader, self._server, stream=True)

    def size(self, seed: int, epoch: int) -> int:
        raise TypeError("len: lanes do not know their lengths. Count steps instead.")

    def identity(self, seed: int, epoch: int) -> dict[str, Any]:
        return {
            "size": -1,
            "order": "lanes",
            "digest": f"{self._lanes} lanes of {self._stream.num_shards} files",
        }

    def sample(self, seed: int, epoch: int) -> str:
        return digest_text(file_names(self._stream))  # So that no row is read twice.

    def is_even(self, run: Pass) -> bool:
        return True

    def check_steps(self, layout: Layout) -> None:
        ops._lanes_at(layout, self._lanes, True, 0)

    def _round(self, run: Pass) -> list[list[tuple[int, int]]]:
        """For each step of a round, this rank's slots and their lanes. All rounds are alike."""
        length = run.layout.slots if run.steps else self._lanes
        starts = range(run.start, run.start + length, run.layout.slots)
        return [
            list(zip(*ops._lanes_at(run.layout, self._lanes, run.steps, p), strict=True))
            for p in starts
        ]

    def _turns(
        self, run: Pass, lanes: list[int], marks: list[Mark]
    ) -> Generator[_Turn, None, None]:
        """This rank's turns without end; `lanes` has those of one round."""
        workers = max(1, self._workers.count)
        owner = {lane: i % workers for i, lane in enumerate(dict.fromkeys(lanes))}
        each = len(lanes) // len(owner)
        fills = self._ranks.group is not None and not run.steps

        def request(number: int, turns: list[tuple[int, int]]) -> _Request:
            return _Request(
                run.seed,
                run.epoch,
                [(n, marks[n], number * each + i % each) for i, n in turns],
                fills,
            )

        turns = list(enumerate(lanes))
        if self._workers.count == 0:
            groups = [[turn] for turn in turns]
        else:
            groups = [
                [turn for turn in turns if owner[turn[1]] == worker] for worker in range(workers)
            ]
        requests = (request(number, group) for number in count_from() for group in groups)
        key = make_key(Purpose.EPOCH, run.seed, run.epoch, run.start, -1 - run.layout.rank)
        with closing(self._workers.answer(requests, key)) as answers:
            while self._workers.count == 0:
                yield from next(answers)
            while True:
                ready: list[Iterator[_Turn]] = [iter(next(answers)) for _ in range(workers)]
                yield from (next(ready[owner[lane]]) for lane in lanes)

    def deliver(self, run: Pass) -> Generator[Delivery, None, None]:
        steps = self._round(run)
        lanes = [lane for step in steps for _, lane in step]
        known = self._gathered(run.mark or (Mark(),) * self._lanes)
        if unknown := [lane for lane in lanes if known[lane] is None]:
            raise ValueError(
                f"samestep: this rank now reads lane {unknown[0]}, whose place its state does not "
                "hold. Load the state of the rank that read it, or one from gather_state_dict()."
            )
        marks = list(known)
        if self._ranks.group is None:
            marks = [mark if lane in lanes else None for lane, mark in enumerate(marks)]
        more = {lane: (known[lane] or Mark()).next != "end" for lane in lanes}
        found = False
        with closing(self._turns(run, lanes, [mark or Mark() for mark in known])) as turns:
            for number, position in enumerate(count_from(run.start, run.layout.slots)):
                batches = []
                for slot, lane in steps[number % len(steps)]:
                    turn = next(turns)
                    marks[lane], more[lane] = turn.mark, turn.more
                    if turn.samples or turn.value is not None:
                        batches.append(
                            Batch(
                                slot, position + slot, turn.samples or 1, turn.samples, turn.value
                            )
                        )
                flags = {"_real": any(batch.real for batch in batches), "_more": any(more.values())}
                all_flags = self._ranks.agree(
                    "lanes",
                    {"epoch": run.epoch, "position": position, **flags},
                    "Take the same batches on every rank.",
                )
                real, going = (any(rank[name] == "True" for rank in all_flags) for name in flags)
                whole = self._ranks.group is not None or self._ranks.size == 1
                if whole and not (real or going or found or run.start):
                    raise ValueError(
                        f"samestep: the lanes have no row, or with drop_last no batch, in epoch "
                        f"{run.epoch}. Check the stream's files."
                    )
                found = found or real
                if real or not going:
                    yield Delivery(
                        position,
                        position + run.layout.slots,
                        not going,
                        batches if real else None,
                        tuple(marks),
                    )
                if not going:
                    return

    def _gathered(self, marks: Marks) -> Marks:
        """Collective. A lane's reader is the rank that has got furthest in it."""
        if self._ranks.group is None:
            return marks
        self._ranks.agree("gather_state_dict", {})
        return tuple(
            max(
                seen, key=lambda mark: (-1, False) if mark is None else (mark.rows, bool(mark.next))
            )
            for seen in zip(*self._ranks.gather(marks), strict=True)
        )

    def batch_at(self, run: Pass, count: int | None) -> Any:
        if count not in (None, 1):
            raise ValueError(
                f"batch_at: a position of lanes is a whole batch; got count {count}. Leave count "
                "out."
            )
        alone = run.layout._replace(ranks=1, rank=0, slots=run.layout.slots if run.steps else 1)
        lanes = [
            lane for step in self._round(run._replace(layout=alone, start=0)) for _, lane in step
        ]
        rounds, slot = divmod(run.start, len(lanes))
        lane = lanes[slot]
        row = (rounds * lanes.count(lane) + lanes[:slot].count(lane)) * self._batch_size
        with serving_here(self._server):
            reader = self._server.open(run.seed, run.epoch, lane)
            reader.skip_to(row)
            if not (rows := reader.take(self._batch_size)):
                raise IndexError(
                    f"batch_at: position {run.start} is a gap, since lane {lane} ends after "
                    f"{reader.position} rows. Pass the position of a batch."
                )
            return self._server.collate(rows, run.seed, run.epoch, row, lane)

    def save_mark(self, mark: Any, gather: bool) -> dict[str, Any]:
        if self._ranks.group is not None and not gather:
            raise RuntimeError(
                "state_dict: each rank knows only the places of its own lanes. Call "
                "gather_state_dict() on every rank, or save_checkpoint()."
            )
        return {"places": json.dumps(self._gathered(mark or (Mark(),) * self._lanes))}

    def load_mark(self, state: dict[str, Any]) -> Any:
        places = parse_places(state, "places")
        if not isinstance(places, list) or len(places) != self._lanes:
            raise ValueError(
                f"load_state_dict: the state's places must hold {self._lanes} lanes; got "
                f"{places!r:.80}. Load a state as gather_state_dict() gave it."
            )
        return tuple(None if fields is None else mark_from(fields) for fields in places)
