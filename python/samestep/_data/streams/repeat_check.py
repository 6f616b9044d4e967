"""Finds out whether a stream gives other first rows when the same epoch is opened again.

A resumed run opens the epoch again, so such a stream could not be resumed. There are two causes.
The stream may be unrepeatable, as when it shuffles by the clock. Or it may have memory: reading it
changes a counter or a generator of its own, on which its rows depend.
"""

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
#: `opening(server, stream)` opens the stream's epoch for a StreamServer. The server is an argument
#: because it owns the RepeatCheck that stores this function. A function that held the server would
#: form a reference cycle, which keeps a dropped loader's stream open.
Opening = Callable[[Any, Any], Reader]


def aside(stream: Any) -> Any:
    """Returns a form of the stream that can be read without disturbing a pass over it.

    That is a copy, except for a stream of the `datasets` library, which reading does not change.
    """
    return stream if is_stream(stream) else safe_copy(stream)


class _FirstReading(NamedTuple):
    """The stream as it was before the epoch, its first rows' digest, and how to open it."""

    memory: Snapshot
    digest: int | None
    opening: Opening


class RepeatCheck:
    """Opens a copy of a stream a second time, and compares the first rows of both readings.

    A stream that reads from a pipe would lose rows that way, or wait for ever. So it is opened
    again only if the first reading has changed its attributes, or has used or made a generator.

    `shards` says that the stream is read in lanes. It then consists of files, which can be opened
    at any time, so it is compared as soon as it is opened. So is a stream that uses a generator and
    holds no iterator, file or queue. Any other is compared at its epoch's end.
    """

    def __init__(self, stream: Any, enabled: bool, shards: bool) -> None:
        # A stream of the `datasets` library has no memory, and a second reader of it may take
        # seconds to close.
        self.enabled = enabled and not is_stream(stream)
        #: Whether the stream was found to have memory. The reading that is under way is still
        #: right, so it is up to the feed when to raise HAS_MEMORY.
        self.remembers = False
        self._stream, self._shards = stream, shards
        self._first: _FirstReading | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The first reading belongs to this process, and its `opening` cannot be pickled.
        return {**vars(self), "_first": None}

    def open(self, server: Any, opening: Opening, from_the_start: bool) -> Reader:
        """Opens the stream for a pass, and returns its reader.

        Nothing is checked unless the reader will read `from_the_start`. One that restores a saved
        state instead never reads the first rows.
        """
        self._first = None
        if not (self.enabled and from_the_start):
            return opening(server, self._stream)
        memory, untouched = Snapshot(self._stream), safe_copy(self._stream)
        made = current.generators_made
        reader = opening(server, self._stream)
        self._first = _FirstReading(memory, reader.digest_after(FIRST_ROWS), opening)
        # Whether the reading has made a `random.Random` with a seed, which may be the clock's.
        made = current.generators_made != made
        if self._shards or ((made or memory.drew()) and not Snapshot(self._stream).holds_a_source):
            # A copy from before the reading has no memory of it. If even that gives other rows, the
            # stream is unrepeatable.
            if made and self._differs(server, untouched):
                raise ValueError(_UNREPEATABLE)
            self._compare(server)
            # Each lane opens the same stream, so one check is enough for all.
            self.enabled = not self._shards
        return reader

    def _differs(self, server: Any, stream: Any) -> bool:
        """Opens `stream`, and tells whether its first rows differ from the first reading's."""
        assert self._first is not None
        with as_in_a_worker(server.kernels):
            digest = self._first.opening(server, stream).digest_after(FIRST_ROWS)
        # A digest of 0 means that there were no rows. That is a stream that can be read only once,
        # for which the next epoch has an error of its own.
        return digest not in (0, self._first.digest)

    def _compare(self, server: Any) -> None:
        """If the first reading has changed the stream, finds out whether that changes its rows."""
        if self._first is not None and not self.remembers and self._first.memory.changed():
            self.remembers = self._differs(server, safe_copy(self._stream))

    def forget(self) -> None:
        """Drops the first reading, with which later ones can no longer be compared."""
        self._first = None

    def end_epoch(self, server: Any) -> None:
        """Call it when a pass has read the last row. Some streams count their epochs only then."""
        self._compare(server)
        self._first = None
