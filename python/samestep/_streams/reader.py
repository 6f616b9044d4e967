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
    """A place in a stream."""

    rows: int = 0
    #: The digest of the next row; "end" if there is none, and empty if it is unknown.
    next: str = ""
    #: The stream's own state as JSON; empty if it cannot restore itself exactly.
    state: str = ""


@contextmanager
def _no_worker_info() -> Iterator[None]:
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


class Reader:
    """One epoch of a stream. It moves forward only. A lane's number is part of its rows' keys."""

    def __init__(self, stream: Any, seed: int, epoch: int, keyed: bool, lane: int = 0) -> None:
        self.seed, self.epoch = seed, epoch
        self._original, self._keyed, self._lane = stream, keyed, lane
        self._open()

    def _open(self, place: Place | None = None) -> None:
        stream = self._original
        self._restores = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        if self._restores:
            try:  # It remembers its place, so each reading needs a copy of its own.
                stream = copy.deepcopy(stream)
            except (TypeError, copy.Error):
                self._restores = False
        self._restores &= not (is_stream(stream) and has_shuffle_buffer(stream))
        self._file_ends = FileEnds(stream) if self._restores and is_stream(stream) else None
        #: Rows taken so far, and those read beyond them.
        self.position = 0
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
        same_epoch = (self.seed, self.epoch) == (seed, epoch)
        return same_epoch and self.position <= position and not self._failed

    def has(self, count: int) -> bool:
        """Whether so many more rows follow. It reads them."""
        with _no_worker_info():
            while len(self._ahead) < count and not self._ended:
                position = self.position + len(self._ahead)
                self._key(Purpose.SAMPLE, position)
                try:
                    self._ahead.append(next(self._rows))
                except StopIteration:
                    self._ended = True
                except Exception as error:
                    # A generator that raised has ended, and would pass for a shorter stream.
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
        if not self._restores or self._ahead or self._ended or self.position == 0:
            return Place(self.position, self.next_digest())
        try:
            state = self._stream.state_dict()
            self._restores = json.loads(text := json.dumps(state, separators=(",", ":"))) == state
        except (TypeError, ValueError):
            self._restores = False
        # Only now, since reading the next row moves the stream.
        following = self.next_digest()
        if self._restores and self._file_ends is not None:
            text = json.dumps(self._file_ends.moved_on(state), separators=(",", ":"))
        return Place(self.position, following, text if self._restores else "")

    def skip_to(self, position: int) -> None:
        while self.position < position and self.take(min(position - self.position, 64)):
            pass

    def go_to(self, place: Place) -> None:
        """Restores the stream's own state if that gives the right next row; else reads up to it."""
        if place.state and self._restores and self.position < place.rows:
            try:
                self._open(place)
                restored = self.position == place.rows and self.next_digest() == place.next
            except Exception:  # Another version of the stream may not know this state.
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
    """What the servers of plain streams and of lanes share. Open readers stay in their process."""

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
        """The lane's reader, at `position` or the stream's end. `place` is where the pass began."""
        if self._process != os.getpid():
            # A forked copy would share its files' offsets. Even closing it could disturb them.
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
