"""The feed of a map-style dataset."""

from collections.abc import Generator, Sized
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._loader.feed import Feed, Leg
from samestep._loader.fetch import Fetcher
from samestep._loader.step import Batch, Delivery
from samestep._loader.user_order import UserOrder
from samestep._loader.workers import Workers, serving_here
from samestep._nested import digest_text
from samestep._rng import Purpose, make_key
from samestep._samplers.samplers import NativeOrder


class IndexedFeed(Feed):
    """Reads each batch's indices from an order, and has the workers fetch them."""

    def __init__(
        self, loader: DataLoader[Any], order: NativeOrder | UserOrder, rng: str | None
    ) -> None:
        self.order = order.name
        self._order = order
        self._collates = loader.batch_sampler is not None
        self._fetcher = Fetcher(loader, rng, order.batched)
        self._workers = Workers(loader, self._fetcher)
        self._dataset_size = self._size_of_dataset()

    def _size_of_dataset(self) -> int | None:
        """Returns the dataset's size if it must stay the same, and otherwise None.

        An order in C++ is made once, for one size. A sampler of the caller's own is read again in
        each epoch, so it can follow a dataset that grows.
        """
        dataset = self._fetcher.dataset
        fixed = isinstance(self._order, NativeOrder) and isinstance(dataset, Sized)
        return len(dataset) if fixed else None

    def size(self, seed: int, epoch: int) -> int:
        return self._order.size(seed, epoch, exact=False)

    def is_even(self, leg: Leg) -> bool:
        return leg.layout.count_steps(self._order.size(leg.seed, leg.epoch), leg.start)[2]

    def identity(self, seed: int, epoch: int) -> tuple[int, str]:
        return self._order.size(seed, epoch), self._order.digest(seed, epoch)

    def sample(self, seed: int, epoch: int) -> str:
        order = self._order
        if isinstance(order, NativeOrder):
            # The state, which ranks compare too, determines every index of an order in C++.
            return ""
        return digest_text(order.read(seed, epoch, _span(0, min(4096, order.size(seed, epoch)))))

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self._order, UserOrder):
            self._order.set_epoch(epoch)

    def deliver(self, leg: Leg) -> Generator[Delivery, None, None]:
        if self._size_of_dataset() != self._dataset_size:
            raise ValueError(
                f"samestep: the dataset must keep its size; it had {self._dataset_size} samples "
                f"when it was prepared, and has {self._size_of_dataset()}. Prepare a new loader."
            )
        seed, epoch, end = leg.seed, leg.epoch, leg.start
        size = self._order.size(seed, epoch)
        # The workers take requests ahead of the loop below, so each needs its own view of the plan.
        plan, ahead = tee(leg.layout.plan(size, end, partial(self._order.read, seed, epoch)))
        requests = ((seed, epoch, part[1], own) for _, _, parts in ahead for part, own in parts)
        key = make_key(Purpose.EPOCH, seed, epoch, leg.start, -1 - leg.layout.rank)
        with closing(self._workers.answer(requests, key)) as answers:
            for position, end, parts in plan:
                batches = []
                for (slot, first, length, real), indices in parts:
                    # Without automatic batching, an index may itself be a list of them.
                    listed = not self._collates and isinstance(indices[0], list)
                    samples = len(indices[0] if listed else indices)
                    unpadded = samples if real == length else real
                    batches.append(Batch(slot, first, samples, unpadded, next(answers)))
                yield Delivery(position, end, end == size, batches)
        # If no step reached the epoch's end, because none was left or drop_last dropped it, an
        # empty delivery must still move the cursor there.
        if end < size or leg.start == size:
            yield Delivery(end, size, True, None)

    def _indices(self, who: str, leg: Leg, count: int | None) -> list[Any]:
        size, wanted = self._order.size(leg.seed, leg.epoch), count or leg.layout.batch_size
        found = leg.layout.handle().count_replay(who, size, leg.start, wanted)
        return self._order.read(leg.seed, leg.epoch, _span(leg.start, found))[0]

    def indices_at(self, leg: Leg, count: int | None) -> list[Any]:
        return self._indices("indices_at", leg, count)

    def batch_at(self, leg: Leg, count: int | None) -> Any:
        request = leg.seed, leg.epoch, leg.start, self._indices("batch_at", leg, count)
        with serving_here(self._fetcher):
            return self._fetcher(request)


def _span(position: int, length: int) -> torch.Tensor:
    return torch.tensor([[position, length]], device="cpu")
