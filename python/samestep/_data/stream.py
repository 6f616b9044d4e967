"""The feed of a stream that every rank and worker reads whole. Its positions count rows."""

import json
from collections.abc import Generator, Sized
from contextlib import closing
from itertools import count as count_from
from typing import Any

from torch.utils.data import DataLoader

from samestep._data.feed import Feed, Pass
from samestep._data.reader import Mark, StreamServer
from samestep._data.step import Batch, Delivery
from samestep._data.workers import Workers, serving_here
from samestep._nested import digest_text
from samestep._rng import Purpose, make_key


def mark_from(fields: Any) -> Mark:
    if not (
        isinstance(fields, list)
        and [type(field) for field in fields] == [int, str, str]
        and fields[0] >= 0
    ):
        raise ValueError(
            f"load_state_dict: the state is damaged: a place in a stream is {fields!r:.80}. Load a "
            "state as state_dict() gave it."
        )
    return Mark(*fields)


def parse_places(state: dict[str, Any], name: str) -> Any:
    try:
        return json.loads(state[name])
    except (KeyError, TypeError, ValueError, RecursionError):
        return state.get(name)


class _Server(StreamServer):
    def __call__(self, request: tuple[Pass, int]) -> tuple[str, Delivery]:
        """The digest of the step's first row, and the step."""
        run, position = request
        layout, seed, epoch = run.layout, run.seed, run.epoch
        reader = self.reader(seed, epoch, run.mark, position)
        first = reader.next_digest()
        rows = reader.take(layout.step_size)
        mark = reader.mark()
        end = reader.position
        if not rows or layout.count_steps(end, position)[0] == 0:
            return first, Delivery(position, end, True, None)
        drops = layout.count_steps(1)[0] == 0
        ended = not reader.has(layout.step_size if drops else 1)
        parts = layout.parts(position, end)
        padding = max((part.position + part.length - end for part in parts), default=0)
        if padding > 0:
            # From the epoch's start; a stream that runs only once has just these rows to offer.
            head = (position > 0 and self.open(seed, epoch).take(padding)) or rows
            rows = rows + [head[i % len(head)] for i in range(padding)]
        batches = [
            Batch(
                *part,
                self.collate(
                    rows[part.position - position :][: part.length], seed, epoch, part.position
                ),
            )
            for part in parts
        ]
        return first, Delivery(
            position,
            end + len(reader.peek(layout.step_size)) if ended else end,
            ended,
            batches,
            mark,
        )


class StreamFeed(Feed):
    def __init__(self, loader: DataLoader[Any], rng: str | None) -> None:
        self._server = _Server(loader, rng)
        self._workers = Workers(loader, self._server, stream=True)
        self._stream: Any = loader.dataset

    def size(self, seed: int, epoch: int) -> int:
        if not isinstance(self._stream, Sized):
            raise TypeError(
                "len: this stream does not know its length. Give it __len__, or count steps."
            )
        return len(self._stream)

    def identity(self, seed: int, epoch: int) -> dict[str, Any]:
        return {"size": -1, "order": "stream"}

    def sample(self, seed: int, epoch: int) -> str:
        with serving_here(self._server):
            return digest_text(self._server.reader(seed, epoch, Mark(), 0).peek(8))

    def is_even(self, run: Pass) -> bool:
        # Its length is unknown, so even a single last row must leave the ranks level.
        return run.layout.count_steps(1)[2]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def deliver(self, run: Pass) -> Generator[Delivery, None, None]:
        run = run._replace(mark=run.mark or Mark(run.start))
        self.set_epoch(run.epoch)
        requests = ((run, position) for position in count_from(run.start, run.layout.step_size))
        key = make_key(Purpose.EPOCH, run.seed, run.epoch, run.start, -1)
        expected = run.mark.next
        with closing(self._workers.answer(requests, key)) as answers:
            for first, delivery in answers:
                if expected not in ("", first):
                    raise ValueError(
                        "samestep: the stream must yield the same rows every time it is read; row "
                        f"{delivery.position} of epoch {run.epoch} differs between readings. Seed "
                        "its shuffle, or use num_workers=0."
                    )
                if delivery.end == 0:
                    raise ValueError(
                        f"samestep: the stream has no row in epoch {run.epoch}. Check its files, "
                        "and that __iter__ starts again each time."
                    )
                yield delivery
                if delivery.ended:
                    return
                expected = delivery.mark.next

    def batch_at(self, run: Pass, count: int | None) -> Any:
        with serving_here(self._server):
            reader = self._server.open(run.seed, run.epoch)
            reader.skip_to(run.start)
            if not (rows := reader.take(count or run.layout.batch_size)):
                raise IndexError(
                    f"batch_at: the stream has {reader.position} rows; got position {run.start}. "
                    "Pass a position within the epoch."
                )
            return self._server.collate(rows, run.seed, run.epoch, run.start)

    def save_mark(self, mark: Any, gather: bool) -> dict[str, Any]:
        return {"place": json.dumps(mark or None)}

    def load_mark(self, state: dict[str, Any]) -> Any:
        fields = parse_places(state, "place")
        if fields is None or state["position"] == state["size"]:
            return None
        mark = mark_from(fields)
        if mark.rows != state["position"]:
            raise ValueError(
                f"load_state_dict: the state's position is {state['position']}, and its place is "
                f"after row {mark.rows}. Load a state as state_dict() gave it."
            )
        return mark
