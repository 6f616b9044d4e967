"""The feed of a map-style dataset."""

from collections.abc import Generator, Sized
from contextlib import closing
from itertools import tee
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._data.feed import Feed, Pass
from samestep._data.fetch import Fetcher
from samestep._data.samplers import NativeOrder
from samestep._data.step import Batch, Delivery
from samestep._data.user_order import UserOrder
from samestep._data.workers import Workers, serving_here
from samestep._native import ops
from samestep._nested import digest_text
from samestep._rng import Purpose, make_key


class IndexedFeed(Feed):
    def __init__(
        self, loader: DataLoader[Any], order: NativeOrder | UserOrder, rng: str | None
    ) -> None:
        self.rewinds = order.name == "sequential"
        self._order = order
        self._collates = loader.batch_sampler is not None
        self._fetcher = Fetcher(loader, rng, order.batched)
        self._workers = Workers(loader, self._fetcher)
        self._dataset_size = self._size_of_dataset()

    def _size_of_dataset(self) -> int | None:
        """Only where the order was made from it: a sampler of the caller's runs in each epoch."""
        dataset = self._fetcher.dataset
        fixed = isinstance(self._order, NativeOrder) and isinstance(dataset, Sized)
        return len(dataset) if fixed else None

    def _exact_size(self, seed: int, epoch: int) -> int:
        order = self._order
        return order.size if isinstance(order, NativeOrder) else order.size(seed, epoch)

    def size(self, seed: int, epoch: int) -> int:
        order = self._order
        return order.size if isinstance(order, NativeOrder) else order.expected_size(seed, epoch)

    def is_even(self, run: Pass) -> bool:
        return run.layout.count_steps(self._exact_size(run.seed, run.epoch), run.start)[2]

    def identity(self, seed: int, epoch: int) -> dict[str, Any]:
        order = self._order
        digest = order.digest if isinstance(order, NativeOrder) else order.digest(seed, epoch)
        fields = {"size": self._exact_size(seed, epoch), "order": order.name}
        return {**fields, "digest": digest} if digest else fields

    def sample(self, seed: int, epoch: int) -> str:
        order = self._order
        if isinstance(order, NativeOrder):
            return ""  # Its identity and the seed tell all.
        return digest_text(order.read(seed, epoch, _span(0, min(4096, order.size(seed, epoch)))))

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self._order, UserOrder):
            self._order.set_epoch(epoch)

    def deliver(self, run: Pass) -> Generator[Delivery, None, None]:
        if self._size_of_dataset() != self._dataset_size:
            raise ValueError(
                f"samestep: the dataset must keep its size; it had {self._dataset_size} samples "
                f"when it was prepared, and has {self._size_of_dataset()}. Prepare a new loader."
            )
        seed, epoch, end = run.seed, run.epoch, run.start
        size = self._exact_size(seed, epoch)
        plan, ahead = tee(
            run.layout.plan(size, end, lambda spans: self._order.read(seed, epoch, spans))
        )
        requests = (
            (seed, epoch, part[1], indices) for _, _, parts in ahead for part, indices in parts
        )
        key = make_key(Purpose.EPOCH, seed, epoch, run.start, -1 - run.layout.rank)
        with closing(self._workers.answer(requests, key)) as answers:
            for position, end, parts in plan:
                batches = []
                for (slot, first, length, real), indices in parts:
                    # Without automatic batching, an index may itself be a list of them.
                    listed = not self._collates and isinstance(indices[0], list)
                    samples = len(indices[0] if listed else indices)
                    batches.append(
                        Batch(
                            slot, first, samples, samples if real == length else real, next(answers)
                        )
                    )
                yield Delivery(position, end, end == size, batches)
        if end < size or run.start == size:
            yield Delivery(end, size, True, None)

    def _indices(self, who: str, run: Pass, count: int | None) -> list[Any]:
        size = self._exact_size(run.seed, run.epoch)
        found = ops._count_replay(who, run.layout, size, run.start, count or run.layout.batch_size)
        return self._order.read(run.seed, run.epoch, _span(run.start, found))[0]

    def indices_at(self, run: Pass, count: int | None) -> list[Any]:
        return self._indices("indices_at", run, count)

    def batch_at(self, run: Pass, count: int | None) -> Any:
        if (self._order.batched or not self._collates) and count not in (None, 1):
            raise ValueError(
                f"batch_at: a position of this loader is a whole batch; got count {count}. Leave "
                "count out."
            )
        request = run.seed, run.epoch, run.start, self._indices("batch_at", run, count)
        with serving_here(self._fetcher):
            return self._fetcher(request)


def _span(position: int, length: int) -> torch.Tensor:
    return torch.tensor([[position, length]], device="cpu")
