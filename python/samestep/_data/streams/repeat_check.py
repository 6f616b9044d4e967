"""Finds out whether a stream starts otherwise when the same epoch is opened again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from samestep._base.objects.copies import safe_copy
from samestep._base.objects.snapshot import Snapshot
from samestep._data.loader.fetch_keys import as_in_a_worker, current
from samestep._data.streams.reader import Reader
from samestep._foreign.datasets import is_stream

#: The rows by which two readings of an epoch's start are compared.
FIRST_ROWS = 8
REMEDY = (
    "Make its shuffle and its augmentation depend on set_epoch() and the global generators alone, "
    "or accept this with check=False."
)
HAS_MEMORY = (
    "samestep: the stream keeps a counter or a generator of its own, so its rows from here on "
    "depend on how often this process has read it. A resumed run, or one with other workers, "
    f"would get other rows. {REMEDY}"
)
_UNREPEATABLE = (
    "samestep: the stream gives other rows each time that it is read, as it does if it shuffles by "
    f"the clock. A rerun or a resumed run would get other rows. {REMEDY}"
)
#: A function of a server and a stream, which opens that stream's epoch. The server is an argument
#: because a function that held it would form a cycle, which keeps a dropped loader's stream open.
Opening = Callable[[Any, Any], Reader]


def aside(stream: Any) -> Any:
    """Returns the stream to open besides the reading of a pass, which must not be disturbed."""
    return stream if is_stream(stream) else safe_copy(stream)


class _FirstReading(NamedTuple):
    """The stream as it was before the epoch, its first rows' digest, and how to open it."""

    memory: Snapshot
    digest: int | None
    opening: Opening


class RepeatCheck:
    """Opens a copy of a stream a second time, and compares the first rows of both readings.

    A stream that reads from a pipe would lose rows that way, or wait for ever. So it does this only
    if the first reading has changed the stream's attributes, or has used a generator.

    Files that come in `shards` can be opened at any time, so they are compared at once. So is a
    stream that uses a generator and holds no iterator. Any other is compared at its epoch's end.
    """

    def __init__(self, stream: Any, enabled: bool, shards: bool) -> None:
        # A stream of `datasets` has no memory, and may take seconds to close.
        self.enabled = enabled and not is_stream(stream)
        #: Whether reading the stream has changed what it gives. Its first reading is still right.
        self.remembers = False
        self._stream, self._shards = stream, shards
        self._first: _FirstReading | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first": None}

    def open(self, server: Any, opening: Opening, from_the_start: bool) -> Reader:
        """Returns a pass's reader. One that goes straight to a later place is not probed."""
        self._first = None
        if not (self.enabled and from_the_start):
            return opening(server, self._stream)
        memory, untouched = Snapshot(self._stream), safe_copy(self._stream)
        made = current.generators_made
        reader = opening(server, self._stream)
        self._first = _FirstReading(memory, reader.digest_after(FIRST_ROWS), opening)
        made = current.generators_made != made
        if self._shards or ((made or memory.drew()) and not Snapshot(self._stream).holds_a_source):
            if made and self._differs(server, untouched):
                raise ValueError(_UNREPEATABLE)
            self._compare(server)
            self.enabled = not self._shards
        return reader

    def _differs(self, server: Any, stream: Any) -> bool:
        assert self._first is not None
        with as_in_a_worker():
            digest = self._first.opening(server, stream).digest_after(FIRST_ROWS)
        # A stream that can be read only once has no row now, and says so in the next epoch.
        return digest not in (0, self._first.digest)

    def _compare(self, server: Any) -> None:
        if self._first is not None and not self.remembers and self._first.memory.changed():
            self.remembers = self._differs(server, safe_copy(self._stream))

    def end_epoch(self, server: Any) -> None:
        """Called when a pass has read the last row. A counter may move only then."""
        self._compare(server)
        self._first = None
