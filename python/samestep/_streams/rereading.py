"""Finds out whether a stream starts otherwise when the same epoch is opened again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from samestep._objects.memory import Memory
from samestep._rng import as_in_a_worker
from samestep._streams.calls import makes_a_generator, watched
from samestep._streams.hugging_face import is_stream
from samestep._streams.reader import Reader

#: The rows by which two readings of an epoch's start are compared.
FIRST_ROWS = 8
REMEDY = (
    "Make its shuffle and its augmentation depend on set_epoch() and the global generators alone."
)


def remembers(epoch: int) -> str:
    """Returns the warning for a stream that has failed the probe."""
    return (
        f"samestep: the stream gives other rows when epoch {epoch} is read again, so it keeps a "
        "counter or a generator of its own. A resumed run, or one with other workers, will get "
        f"other rows. {REMEDY}"
    )


def undisturbed(stream: Any) -> AbstractContextManager[None]:
    """Returns the context in which to open the stream besides the reading of a pass."""
    return nullcontext() if is_stream(stream) else Memory(stream).restored()


class Rereading:
    """Opens a stream a second time, if there is a sign that it has memory or randomness.

    It takes a sign, since a stream that reads from a pipe would lose rows or wait for ever. Files
    that come in `shards` can be opened at any time, so they are probed at once. So is a stream that
    uses a generator and holds no iterator. Any other is probed only once its epoch has ended.
    """

    def __init__(self, stream: Any, enabled: bool, shards: bool) -> None:
        # A stream of `datasets` has no memory, and may take seconds to close.
        self.enabled = enabled and not is_stream(stream)
        #: Whether two readings have differed.
        self.differed = False
        self._stream, self._shards = stream, shards
        #: The stream as it was before the epoch, whether it made a generator for its first rows,
        #: their digest, and the function that opens the epoch. That is given the server instead of
        #: holding it, since a cycle would keep a dropped loader's stream open.
        self._first: tuple[Memory, bool, int | None, Callable[[Any], Reader]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first": None}

    def open(
        self, server: Any, open_reader: Callable[[Any], Reader], from_the_start: bool
    ) -> Reader:
        """Returns a pass's reader. One that goes straight to a later place is not probed."""
        self._first = None
        if not (self.enabled and from_the_start):
            return open_reader(server)
        memory = Memory(self._stream)
        reader, early = watched(partial(open_reader, server), makes_a_generator)
        digest, late = watched(partial(reader.digest_after, FIRST_ROWS), makes_a_generator)
        self._first = memory, early or late, digest, open_reader
        if self._shards:
            self.enabled = False
            self.compare(server)
        elif (early or late or memory.drew()) and not Memory(self._stream).holds_a_source:
            self.compare(server)
        return reader

    def compare(self, server: Any) -> None:
        """Reads the first rows again, if there is a sign."""
        if self._first is None or self.differed:
            return
        memory, made_a_generator, digest, open_reader = self._first
        if made_a_generator or memory.changed():
            with undisturbed(self._stream), as_in_a_worker():
                # A stream that can be read only once has no row now, and says so in the next epoch.
                self.differed = open_reader(server).digest_after(FIRST_ROWS) not in (0, digest)

    def end_epoch(self, server: Any) -> None:
        """Called when a pass has read the last row. A counter may move only then."""
        self.compare(server)
        self._first = None
