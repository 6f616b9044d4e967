"""Reads one stream's rows, each under its key, and gets back to a place in it."""

import copy
import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data._utils import worker

from samestep._base.checks import signed
from samestep._base.nested import digest_text
from samestep._data.loader.fetch_keys import key_fetch
from samestep._data.loader.workers import raise_at
from samestep._data.streams.place import Place
from samestep._data.streams.running_digest import as_text, continued
from samestep._foreign.datasets import FileEnds, has_shuffle_buffer, is_stream
from samestep._order.keys import make_key

#: A stream's own state is trusted only if restoring it gives so many following rows again.
LOOK_AHEAD = 64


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
    row numbers in different lanes get different keys. With `checks`, it keeps a running digest of
    the rows.
    """

    def __init__(
        self, stream: Any, seed: int, epoch: int, keyed: bool, checks: bool, lane: int = 0
    ) -> None:
        self._checks = checks
        #: The stops, where steps or batches end, as a first position and the stride between them.
        #: place() is called only there, so only there is the stream asked for its own state.
        self.stops: tuple[int, int] | None = None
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
        #: The running digest of the rows taken, and after each row ahead that has been digested.
        self.digest: int | None = 0 if self._checks else None
        self._digests: deque[int] = deque()
        #: The stream's own state as JSON, at each stop among the rows ahead.
        self._states: dict[int, str] = {}
        #: The next row's position and digest, since each step asks for it twice.
        self._next = -1, ""
        #: What the stream raised while it was read ahead. It is kept until that row is needed.
        self._error: Exception | None = None
        self._ended = self._failed = False
        self._stream = stream
        self._key("epoch", 0)
        with _no_worker_info():
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(self.epoch)
            if place is not None and self._restores:
                stream.load_state_dict(json.loads(place.state))
                self.position = place.rows
                known = self._checks and place.digest
                self.digest = signed(int(place.digest, 16)) if known else None
            self._rows = iter(stream)

    def _key(self, use: str, position: int) -> None:
        if self._keyed:
            key_fetch(make_key(use, self.seed, self.epoch, position, self._lane))

    def can_reach(self, seed: int, epoch: int, position: int) -> bool:
        """Tells whether reading on can get there, so that the stream need not be opened again."""
        same_epoch = (self.seed, self.epoch) == (seed, epoch)
        return same_epoch and self.position <= position and not self._failed

    def _save_state(self, position: int) -> None:
        """Takes the stream's state before the row at `position` is read, which would advance it.

        It counts only if JSON keeps it exactly.
        """
        try:
            state = self._stream.state_dict()
            self._restores = json.loads(text := json.dumps(state, separators=(",", ":"))) == state
            self._states[position] = text
        except (TypeError, ValueError):
            self._restores = False

    def _read_ahead(self, count: int) -> None:
        """Reads until `count` rows are ahead, or the stream has ended or raised."""
        if len(self._ahead) >= count:
            return
        first, stride = self.stops or (0, 0)
        with _no_worker_info():
            while len(self._ahead) < count and not self._ended:
                position = self.position + len(self._ahead)
                at_a_stop = stride and position > first and (position - first) % stride == 0
                if self._restores and at_a_stop:
                    self._save_state(position)
                self._key("sample", position)
                try:
                    self._ahead.append(next(self._rows))
                except StopIteration:
                    self._ended = True
                except Exception as error:
                    self._ended, self._error = True, error

    def has(self, count: int) -> bool:
        """Tells whether at least `count` more rows follow. It reads them ahead to find out."""
        self._read_ahead(count)
        if self._error is not None and len(self._ahead) < count:
            # A generator that has raised yields nothing more. Note the failure, or a retry would
            # reuse this reader and take that for the end of the stream.
            self._failed, position = True, self.position + len(self._ahead)
            raise_at(self._error, f"reading the stream at epoch {self.epoch}, position {position}")
        return len(self._ahead) >= count

    def digest_after(self, count: int) -> int | None:
        """Returns the running digest after `count` more rows, or after all that can be read."""
        self._read_ahead(count)
        count, done = min(count, len(self._ahead)), len(self._digests)
        if self.digest is None or count == 0:
            return self.digest
        if done < count:
            last = self._digests[-1] if done else self.digest
            self._digests.extend(continued(last, islice(self._ahead, done, None)))
        return self._digests[count - 1]

    def take(self, count: int) -> list[Any]:
        self.has(count)
        self.digest = self.digest_after(count)
        rows = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        for _ in rows if self.digest is not None else ():
            self._digests.popleft()
        self.position += len(rows)
        if self._states:
            self._states = {at: text for at, text in self._states.items() if at >= self.position}
        return rows

    def peek(self, count: int) -> list[Any]:
        self.has(count)
        return list(islice(self._ahead, count))

    def next_digest(self) -> str:
        if self._next[0] != self.position:
            self._next = self.position, digest_text(self._ahead[0]) if self.has(1) else "end"
        return self._next[1]

    def place(self) -> Place:
        """Returns the place after the rows taken so far.

        It holds the stream's own state only at a stop, and only if the stream can restore itself.
        """
        following, digest = self.next_digest(), as_text(self.digest)
        if not (self._restores and (text := self._states.get(self.position))):
            return Place(self.position, following, "", digest)
        ahead = as_text(self.digest_after(LOOK_AHEAD)) if digest else ""
        if self._file_ends is not None:
            text = json.dumps(self._file_ends.moved_on(json.loads(text)), separators=(",", ":"))
        return Place(self.position, following, text, digest, ahead)

    def skip_to(self, position: int) -> None:
        while self.position < position and self.take(min(position - self.position, 64)):
            pass

    def _restore(self, place: Place) -> bool:
        """Loads the stream's own state, and tells whether the right rows follow."""
        try:
            self._open(place)
            if self.position != place.rows or self.next_digest() != place.next:
                return False
            return self.digest is None or place.ahead == as_text(self.digest_after(LOOK_AHEAD))
        except Exception:
            # The state may be from another version of the stream. Reading up to it still works.
            return False

    def go_to(self, place: Place) -> None:
        """Moves forward to `place`, and raises ValueError if the stream differs there.

        It restores the stream's own state if that gives the expected rows. Otherwise it reads and
        discards all rows up to the place, and compares their running digest.
        """
        if place.state and self._restores and self.position < place.rows:
            if self._restore(place):
                return
            self._open()
        self.skip_to(place.rows)
        if self.position < place.rows:
            problem = "has ended"
        elif place.next not in ("", self.next_digest()):
            problem = "gives another"
        elif place.digest and as_text(self.digest) not in ("", place.digest):
            problem = "has given other rows on the way"
        else:
            return
        raise ValueError(
            f"samestep: the stream must yield the same rows as before; after {place.rows} rows of "
            f"epoch {self.epoch} it {problem}. Use the same files, and make its shuffle and its "
            "augmentation depend on set_epoch() and the global generators alone."
        )
