"""The C++ orders as torch samplers."""

import weakref
from collections.abc import Iterator, Sized
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch.utils.data import RandomSampler, Sampler

from samestep._checks import choice, flag, integer, numbers, optional, seed_of, signed, size_of
from samestep._native import OrderHandle, ops
from samestep._samplers.layout import Rules


class NativeOrder:
    """An order in C++. `maker` names the op that makes it, and it pickles as that call."""

    def __init__(self, maker: str, *arguments: Any) -> None:
        self._call = (maker, *arguments)
        handle: OrderHandle = getattr(ops, maker)(*arguments)
        self.name, self.positions, self._digest, self.dataset_size, self.batched = handle.info()
        self._handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeOrder, self._call

    def size(self, seed: int, epoch: int, exact: bool = True) -> int:
        """The positions in an epoch."""
        return self.positions

    def digest(self, seed: int, epoch: int) -> str:
        """What a state holds to tell this order from others of its name and size."""
        return self._digest

    def read(self, seed: int, epoch: int, spans: torch.Tensor) -> list[list[Any]]:
        """The indices of each row of `spans`: a position and a length."""
        found, ends = self._handle.read(seed, epoch, spans)
        indices = found.tolist()
        return [indices[a:b] for a, b in pairwise([0, *ends])]


class OrderSampler(Sampler[Any]):
    """Like accelerate's sampler, it moves to the next epoch when a pass ends."""

    def __init__(self, order: NativeOrder, data_seed: int | None) -> None:
        self._order = order
        self._explicit_seed = data_seed is not None
        seed = torch.initial_seed() if data_seed is None else data_seed
        self.initial_seed = seed_of(type(self).__name__, "data_seed", seed)
        self.epoch = 0
        #: The prepared loaders that follow set_epoch().
        self._followers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_followers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _followers=weakref.WeakSet())

    def _current_order(self) -> NativeOrder:
        return self._order

    def set_epoch(self, epoch: int) -> None:
        epoch = integer("set_epoch", "epoch", epoch)
        for loader in self._followers:
            loader.set_epoch(epoch)
        self.epoch = epoch

    def __len__(self) -> int:
        return self._current_order().positions

    def _batches(self, rules: Rules, who: str) -> Iterator[list[int]]:
        """One rank's batches of this epoch."""
        order, seed, epoch = self._current_order(), signed(self.initial_seed), self.epoch
        read = partial(order.read, seed, epoch)
        for _, _, parts in rules.shard_layout(who).plan(order.positions, 0, read):
            for _, indices in parts:
                yield indices
        self.epoch += 1

    def __iter__(self) -> Iterator[Any]:
        batched = self._order.batched
        batches = self._batches(Rules(1024, batched=batched), "sampler")
        if batched:
            yield from batches
        else:
            for batch in batches:
                yield from batch


def is_native(sampler: Any) -> bool:
    """Whether its indices are its order's: a subclass may have changed them."""
    return isinstance(sampler, OrderSampler) and type(sampler).__iter__ is OrderSampler.__iter__


class SeedableRandomSampler(OrderSampler, RandomSampler):
    """A new shuffle in each epoch, from `data_seed` or else `torch.initial_seed()`.

    Order "torch" gives the indices of accelerate's sampler of this name. Order "stateless" needs no
    memory, and reaches any position at once.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        data_seed: int | None = None,
        order: Literal["torch", "stateless"] = "torch",
    ) -> None:
        who = "SeedableRandomSampler"
        choice(who, "order", order, ("torch", "stateless"))
        self.data_source = data_source
        self.replacement = flag(who, "replacement", replacement)
        self._num_samples = optional(who, "num_samples", num_samples)
        self.generator = generator
        self.order = order
        OrderSampler.__init__(self, self._make_order(order), data_seed)

    def _make_order(self, name: str) -> NativeOrder:
        size = size_of("SeedableRandomSampler", self.data_source)
        return NativeOrder("_random", size, self.replacement, self._num_samples, name)

    def _current_order(self) -> NativeOrder:
        # As torch's sampler does, it follows a dataset that grows.
        if len(self.data_source) != self._order.dataset_size:
            self._order = self._make_order(self.order)
        return self._order


class WeightedSampler(OrderSampler):
    """Draws `num_samples` indices an epoch, in proportion to `weights`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        *,
        data_seed: int | None = None,
    ) -> None:
        who = "WeightedSampler"
        self.num_samples = integer(who, "num_samples", num_samples, 1)
        self.replacement = flag(who, "replacement", replacement)
        # A copy, so that a pickle holds the weights that the order was made from.
        values = numbers(who, "weights", weights, whole=False).clone()
        order = NativeOrder("_weighted", values, self.num_samples, self.replacement)
        super().__init__(order, data_seed)


class MixtureSampler(OrderSampler):
    """Indices into the concatenation of sources, with every prefix in proportion to `weights`.

    Each source is used up, across epochs, before any of its samples repeats.
    """

    def __init__(
        self, sizes: Any, weights: Any, num_samples: int, *, data_seed: int | None = None
    ) -> None:
        who = "MixtureSampler"
        self.num_samples = integer(who, "num_samples", num_samples, 1)
        counts = numbers(who, "sizes", sizes, whole=True).clone()
        shares = numbers(who, "weights", weights, whole=False).to(torch.float64, copy=True)
        super().__init__(NativeOrder("_mixture", counts, shares, self.num_samples), data_seed)


class TokenBudgetBatchSampler(OrderSampler):
    """Batches of similar length, each with longest length x batch size <= `max_tokens`."""

    def __init__(self, lengths: Any, max_tokens: int, *, data_seed: int | None = None) -> None:
        who = "TokenBudgetBatchSampler"
        self.max_tokens = integer(who, "max_tokens", max_tokens, 1)
        counts = numbers(who, "lengths", lengths, whole=True).clone()
        super().__init__(NativeOrder("_token_budget", counts, self.max_tokens), data_seed)
