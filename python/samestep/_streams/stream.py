"""The feed of a stream that every rank and worker reads whole. Its positions count rows."""

import json
from collections.abc import Generator, Sized
from contextlib import closing
from itertools import count as count_from
from typing import Any

from torch.utils.data import DataLoader

from samestep._loader.feed import Feed, Leg
from samestep._loader.state import damaged
from samestep._loader.step import Batch, Delivery
from samestep._loader.workers import Workers, serving_here
from samestep._nested import digest_text
from samestep._rng import Purpose, make_key
from samestep._streams.reader import Place, StreamServer


def place_from(fields: Any) -> Place:
    """Returns the Place for a list from a state. Raises ValueError if it is damaged."""
    kinds = [type(field) for field in fields] if isinstance(fields, list) else None
    if kinds != [int, str, str] or fields[0] < 0:
        raise damaged(f"a place in a stream is {fields!r:.80}")
    return Place(*fields)


def parse_places(state: dict[str, Any], name: str) -> Any:
    """Decodes a state's JSON field. One that is not JSON comes back as is, for later checks."""
    try:
        return json.loads(state[name])
    except (KeyError, TypeError, ValueError, RecursionError):
        return state.get(name)


class _Server(StreamServer):
    """Reads all rows of a step, and collates only this rank's batches."""

    def __call__(self, request: tuple[Leg, int]) -> tuple[str, Delivery]:
        """Returns the digest of the first row of the step at that position, and the step."""
        leg, position = request
        layout, seed, epoch = leg.layout, leg.seed, leg.epoch
        reader = self.reader(seed, epoch, leg.place, position)
        first = reader.next_digest()
        rows = reader.take(layout.step_size)
        place = reader.place()
        end = reader.position
        if not rows or layout.count_steps(end, position)[0] == 0:
            return first, Delivery(position, end, True, None)
        # A layout in which a single row makes no step is one with drop_last.
        drops = layout.count_steps(1)[0] == 0
        ended = not reader.has(layout.step_size if drops else 1)
        parts = layout.parts(position, end)
        padding = max((part.position + part.length - end for part in parts), default=0)
        if padding > 0:
            # Padding comes from the epoch's start. A stream that can be read only once yields
            # nothing when it is opened again, so this step's own rows are repeated instead.
            head = (position > 0 and self.open(seed, epoch).take(padding)) or rows
            rows = rows + [head[i % len(head)] for i in range(padding)]
        batches = []
        for part in parts:
            own = rows[part.position - position :][: part.length]
            batches.append(Batch(*part, self.collate(own, seed, epoch, part.position)))
        # With drop_last, the last step must move the cursor past the dropped rows to the epoch's
        # end.
        end += len(reader.peek(layout.step_size)) if ended else 0
        return first, Delivery(position, end, ended, batches, place)


class StreamFeed(Feed):
    """Has every rank and worker read the whole stream, and keep only its own steps and batches."""

    order = "stream"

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

    def sample(self, seed: int, epoch: int) -> str:
        with serving_here(self._server):
            return digest_text(self._server.reader(seed, epoch, Place(), 0).peek(8))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        leg = leg._replace(place=leg.place or Place(leg.start))
        self.set_epoch(leg.epoch)
        requests = ((leg, position) for position in count_from(leg.start, leg.layout.step_size))
        key = make_key(Purpose.EPOCH, leg.seed, leg.epoch, leg.start, -1)
        expected = leg.place.next
        with closing(self._workers.answer(requests, key)) as answers:
            for first, delivery in answers:
                # Consecutive steps may come from different workers, each with its own reading.
                # Unless a step starts with the row that followed the last one, rows would be
                # repeated or lost.
                if expected not in ("", first):
                    raise ValueError(
                        "samestep: the stream must yield the same rows every time it is read; row "
                        f"{delivery.position} of epoch {leg.epoch} differs between readings. Seed "
                        "its shuffle, or use num_workers=0."
                    )
                if delivery.end == 0:
                    raise ValueError(
                        f"samestep: the stream has no row in epoch {leg.epoch}. Check its files, "
                        "and that __iter__ starts again each time."
                    )
                yield delivery
                if delivery.ended:
                    return
                expected = delivery.place.next

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        with serving_here(self._server):
            reader = self._server.open(leg.seed, leg.epoch)
            reader.skip_to(leg.start)
            if not (rows := reader.take(count or leg.layout.batch_size)):
                raise IndexError(
                    f"batch_at: the stream has {reader.position} rows; got position {leg.start}. "
                    "Pass a position within the epoch."
                )
            return self._server.collate(rows, leg.seed, leg.epoch, leg.start)

    def save_place(self, place: Any, gather: bool) -> dict[str, Any]:
        return {"place": json.dumps(place or None)}

    def load_place(self, state: dict[str, Any]) -> Any:
        fields = parse_places(state, "place")
        if fields is None or state["position"] == state["size"]:
            return None
        place = place_from(fields)
        if place.rows != state["position"]:
            raise damaged(f"its position is {state['position']}, and its place is row {place.rows}")
        return place
