"""What the feeds of whole streams and of lanes share: open readers, and collating under a key."""

import os
from typing import Any

from torch.utils.data import DataLoader

from samestep._data.loader.fetch_kernels import FetchKernels
from samestep._data.loader.fetch_keys import key_fetch
from samestep._data.loader.options import Options
from samestep._data.loader.workers import raise_at
from samestep._data.streams.place import Place
from samestep._data.streams.reader import Reader
from samestep._data.streams.repeat_check import RepeatCheck, aside
from samestep._order.keys import make_key


class StreamServer:
    """What the servers of whole streams and of lanes share: readers, and collating under a key.

    A reader stays open between requests, so that the next need not read from the start. It belongs
    to the process that opened it, and is neither pickled nor used after a fork.
    """

    def __init__(self, loader: DataLoader[Any], options: Options, kernels: FetchKernels) -> None:
        self.kernels: FetchKernels | None = kernels
        self.dataset: Any = loader.dataset
        self.keys, self.checks = options["rng"] is not None, options["check"]
        has_lanes = options["lanes"] is not None
        self.repeat_check = RepeatCheck(self.dataset, options["check"], shards=has_lanes)
        self._collate = loader.collate_fn
        self._collates = loader.batch_sampler is not None
        self._readers: dict[int, Reader] = {}
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def forget(self) -> None:
        """Closes the readers, so that the next request reads anew."""
        self._readers = {}
        self.repeat_check.forget()

    def lane_of(self, stream: Any, lane: int) -> Any:
        return stream

    def _open(self, stream: Any, seed: int, epoch: int, lane: int) -> Reader:
        return Reader(self.lane_of(stream, lane), seed, epoch, self.keys, self.checks, lane)

    def open_aside(self, seed: int, epoch: int, lane: int = 0) -> Reader:
        """Returns a reader that does not disturb those of a pass."""
        return self._open(aside(self.dataset), seed, epoch, lane)

    def reader(
        self, seed: int, epoch: int, place: Place, position: int, stride: int, lane: int = 0
    ) -> Reader:
        """Returns the lane's reader, moved to `position` or to the stream's end if that is sooner.

        `place` is where the leg began. A reader that is not there yet goes there first, which may
        spare it the rows before. Its places will be asked for every `stride` rows from `position`.
        """
        if self._process != os.getpid():
            # Readers inherited through a fork share their files' offsets with the parent, so they
            # must not be used. Even closing them could disturb the parent, so keep a reference.
            self._inherited, self._readers, self._process = self._readers, {}, os.getpid()
        reader = self._readers.pop(lane, None)
        if reader is None or not reader.can_reach(seed, epoch, position):

            def opening(server: StreamServer, stream: Any) -> Reader:
                opened = server._open(stream, seed, epoch, lane)
                opened.stops = position, stride
                return opened

            reader = self.repeat_check.open(self, opening, from_the_start=not place.state)
        reader.stops = position, stride
        if reader.position < place.rows:
            reader.go_to(place)
        reader.skip_to(position)
        self._readers[lane] = reader
        return reader

    def collate(self, rows: list[Any], seed: int, epoch: int, position: int, lane: int = 0) -> Any:
        if self.keys:
            key_fetch(make_key("batch", seed, epoch, position, lane))
        try:
            return self._collate(rows if self._collates else rows[0])
        except Exception as error:
            raise_at(error, f"collating the batch at epoch {epoch}, position {position}")
