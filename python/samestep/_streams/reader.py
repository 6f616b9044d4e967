"""Reads one stream's rows, each under its key, and gets back to a place in it."""

import copy
import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

from samestep._loader.workers import raise_at
from samestep._nested import digest_text
from samestep._rng import Purpose, key_fetch, make_key
from samestep._streams.hugging_face import FileEnds, has_shuffle_buffer, is_stream


class Place(NamedTuple):
    """Where a stream stands: after `rows` rows, with what is needed to return there and verify."""

    rows: int = 0
    #: The digest of the next row; "end" if there is none, and empty if it is unknown.
    next: str = ""
    #: The stream's own state as JSON; empty if it cannot restore itself exactly.
    state: str = ""


@contextmanager
def _no_worker_info() -> Iterator[None]:
    """Hides from the stream that it is in a worker.

    A stream that saw its worker would yield only that worker's share, and its rows would depend on
    `num_workers`.
    """
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


class Reader:
    """Reads one epoch of a stream or lane, forward only. Its `position` counts rows.

    If `keyed`, each row is read under its key. The lane's number is part of that key, so that equal
    row numbers in different lanes get different keys.
    """

    def __init__(self, stream: Any, seed: int, epoch: int, keyed: bool, lane: int = 0) -> None:
        self.seed, self.epoch = seed, epoch
        self._original, self._keyed, self._lane = stream, keyed, lane
        self._open()

    def _open(self, place: Place | None = None) -> None:
        """Starts reading the epoch: from `place` if the stream can restore it, else from row 0."""
        stream = self._original
        self._restores = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        if self._restores:
            # A stream with a state changes as it is read, so readers that shared one would disturb
            # each other.
            try:
                stream = copy.deepcopy(stream)
            except (TypeError, copy.Error):
                self._restores = False
        self._restores &= not (is_stream(stream) and has_shuffle_buffer(stream))
        self._file_ends = FileEnds(stream) if self._restores and is_stream(stream) else None
        #: The number of rows taken so far.
        self.position = 0
        #: Rows that have been read from the stream, but not yet taken.
        self._ahead: deque[Any] = deque()
        self._ended = self._failed = False
        self._stream = stream
        self._key(Purpose.EPOCH, 0)
        with _no_worker_info():
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(self.epoch)
            if place is not None and self._restores:
                stream.load_state_dict(json.loads(place.state))
                self.position = place.rows
            self._rows = iter(stream)

    def _key(self, purpose: Purpose, position: int) -> None:
        if self._keyed:
            key_fetch(make_key(purpose, self.seed, self.epoch, position, self._lane))

    def can_reach(self, seed: int, epoch: int, position: int) -> bool:
        """Tells whether reading on can get there, so that the stream need not be opened again."""
        same_epoch = (self.seed, self.epoch) == (seed, epoch)
        return same_epoch and self.position <= position and not self._failed

    def has(self, count: int) -> bool:
        """Tells whether at least `count` more rows follow. It reads them ahead to find out."""
        with _no_worker_info():
            while len(self._ahead) < count and not self._ended:
                position = self.position + len(self._ahead)
                self._key(Purpose.SAMPLE, position)
                try:
                    self._ahead.append(next(self._rows))
                except StopIteration:
                    self._ended = True
                except Exception as error:
                    # A generator that has raised yields nothing more. Note the failure, or a retry
                    # would reuse this reader and take that for the end of the stream.
                    self._failed = True
                    where = f"reading the stream at epoch {self.epoch}, position {position}"
                    raise_at(error, where)
        return len(self._ahead) >= count

    def take(self, count: int) -> list[Any]:
        self.has(count)
        rows = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        self.position += len(rows)
        return rows

    def peek(self, count: int) -> list[Any]:
        self.has(count)
        return list(self._ahead)[:count]

    def next_digest(self) -> str:
        return digest_text(self._ahead[0]) if self.has(1) else "end"

    def place(self) -> Place:
        """Returns the place after the rows taken so far.

        It holds the stream's own state only if JSON keeps that exactly, and if no row has been read
        ahead: the state would be past such a row, and a resume would lose it.
        """
        if not self._restores or self._ahead or self._ended or self.position == 0:
            return Place(self.position, self.next_digest())
        try:
            state = self._stream.state_dict()
            self._restores = json.loads(text := json.dumps(state, separators=(",", ":"))) == state
        except (TypeError, ValueError):
            self._restores = False
        # Read the next row only after taking the stream's state, because reading advances it.
        following = self.next_digest()
        if self._restores and self._file_ends is not None:
            text = json.dumps(self._file_ends.moved_on(state), separators=(",", ":"))
        return Place(self.position, following, text if self._restores else "")

    def skip_to(self, position: int) -> None:
        while self.position < position and self.take(min(position - self.position, 64)):
            pass

    def go_to(self, place: Place) -> None:
        """Moves forward to `place`, and raises ValueError if the stream differs there.

        It restores the stream's own state if that gives the expected next row. Otherwise it reads
        and discards all rows up to the place.
        """
        if place.state and self._restores and self.position < place.rows:
            try:
                self._open(place)
                restored = self.position == place.rows and self.next_digest() == place.next
            except Exception:
                # The state may be from another version of the stream. Reading up to it still works.
                restored = False
            if restored:
                return
            self._open()
        self.skip_to(place.rows)
        arrived = self.position == place.rows
        if place.rows > 0 and not (arrived and place.next in ("", self.next_digest())):
            raise ValueError(
                f"samestep: the stream must yield the same rows as before; after {place.rows} rows "
                f"of epoch {self.epoch} it {'gives another' if arrived else 'has ended'}. "
                "Use the same files, and seed its shuffle."
            )


class StreamServer:
    """What the servers of whole streams and of lanes share: readers, and collating under a key.

    A reader stays open between requests, so that the next need not read from the start. It belongs
    to the process that opened it, and is neither pickled nor used after a fork.
    """

    def __init__(self, loader: DataLoader[Any], rng: str | None) -> None:
        self.dataset: Any = loader.dataset
        self.keys = rng is not None
        self._collate = loader.collate_fn
        self._collates = loader.batch_sampler is not None
        self._readers: dict[int, Reader] = {}
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def stream(self, lane: int) -> Any:
        return self.dataset

    def open(self, seed: int, epoch: int, lane: int = 0) -> Reader:
        return Reader(self.stream(lane), seed, epoch, self.keys, lane)

    def reader(self, seed: int, epoch: int, place: Place, position: int, lane: int = 0) -> Reader:
        """Returns the lane's reader, moved to `position` or to the stream's end if that is sooner.

        `place` is where the leg began. A reader that is not there yet goes there first, which may
        spare it the rows before.
        """
        if self._process != os.getpid():
            # Readers inherited through a fork share their files' offsets with the parent, so they
            # must not be used. Even closing them could disturb the parent, so keep a reference.
            self._inherited, self._readers, self._process = self._readers, {}, os.getpid()
        reader = self._readers.pop(lane, None)
        if reader is None or not reader.can_reach(seed, epoch, position):
            reader = self.open(seed, epoch, lane)
        if reader.position < place.rows:
            reader.go_to(place)
        reader.skip_to(position)
        self._readers[lane] = reader
        return reader

    def collate(self, rows: list[Any], seed: int, epoch: int, position: int, lane: int = 0) -> Any:
        if self.keys:
            key_fetch(make_key(Purpose.BATCH, seed, epoch, position, lane))
        try:
            return self._collate(rows if self._collates else rows[0])
        except Exception as error:
            raise_at(error, f"collating the batch at epoch {epoch}, position {position}")
