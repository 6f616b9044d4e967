"""The C++ orders as torch samplers."""

import weakref
from collections.abc import Iterator, Sized
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, Literal, get_args

import torch
from torch.utils.data import RandomSampler, Sampler

from samestep._base.checks import choice, flag, integer, numbers, optional, seed_of, signed, size_of
from samestep._native import OrderHandle, ops
from samestep._order.layout import Rules

OrderName = Literal["torch", "stateless", "block"]
#: What decides an order, by the names under which a caller might try to change it.
_FIXED = ("weights", "sizes", "lengths", "num_samples", "replacement", "max_tokens", "initial_seed")


class NativeOrder:
    """An order that C++ computes. `maker` names the op that makes it from `arguments`.

    A sampler pickles that `call` in its place, so that the C++ object need not be pickled.
    """

    def __init__(self, maker: str, *arguments: Any) -> None:
        self.call = (maker, *arguments)
        handle: OrderHandle = getattr(ops, maker)(*arguments)
        self.name, self.positions, self.digest, self.dataset_size, self.batched = handle.info()
        self.handle = handle

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.call[1:]


def read_spans(
    order: OrderHandle, seed: int, epoch: int, across: bool, spans: torch.Tensor
) -> list[list[Any]]:
    """The indices of each row of `spans`: a position and a length."""
    found, ends = order.read(seed, epoch, spans, across)
    indices = found.numpy().data
    return [indices[a:b].tolist() for a, b in pairwise([0, *ends])]


class OrderSampler(Sampler[Any]):
    """The base of samestep's samplers, which yield the indices of a NativeOrder.

    Like accelerate's sampler, it moves to the next epoch when a pass ends. A prepared loader does
    not iterate over it, but reads the order directly.
    """

    #: Those of _FIXED that may be assigned.
    _assignable: tuple[str, ...] = ()

    def __init__(self, order: NativeOrder, data_seed: int | None) -> None:
        self._order = order
        self._explicit_seed = data_seed is not None
        seed = torch.initial_seed() if data_seed is None else data_seed
        self.initial_seed = seed_of(type(self).__name__, "data_seed", seed)
        self.epoch = 0
        #: The prepared loaders made from this sampler, whose cursors set_epoch() must move too.
        self._followers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        followed = bool(own.get("_followers"))
        same = isinstance(value, int) and value == own.get(name)
        if followed and name in _FIXED and name not in self._assignable and not same:
            raise AttributeError(
                f"{type(self).__name__}: {name} cannot be changed after prepare(), since the order "
                "was computed from it. Make a new sampler and prepare a new loader, then call its "
                "set_epoch()."
            )
        # Until it is prepared, a subclass may keep whatever it likes under this name.
        if name == "weights" and (followed or type(self).__module__ == "samestep"):
            value = self._take_weights(value)
        super().__setattr__(name, value)

    def _take_weights(self, weights: Any) -> Any:
        """Hears of an assignment, and returns what the attribute is to hold."""
        return weights

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_order": self._order.call, "_followers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _order=NativeOrder(*state["_order"]), _followers=weakref.WeakSet())

    def _current_order(self) -> NativeOrder:
        return self._order

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, here and in the prepared loaders that use this.

        Args:
            epoch: The epoch, from 0.

        Raises:
            ValueError: If `epoch` is out of range, or comes before that of a state which such a
                loader has just loaded.
            TypeError: If `epoch` is not an integer.

        Example:
            >>> sampler = samestep.SeedableRandomSampler(range(8), data_seed=0)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        epoch = integer("set_epoch", "epoch", epoch)
        for loader in self._followers:
            loader.set_epoch(epoch)
        self.epoch = epoch

    def __len__(self) -> int:
        return self._current_order().positions

    def _batches(self, rules: Rules, who: str) -> Iterator[list[int]]:
        """Yields one rank's batches of the current epoch, and then moves to the next epoch."""
        order, seed, epoch = self._current_order(), signed(self.initial_seed), self.epoch
        read = partial(read_spans, order.handle, seed, epoch, False)
        for _, _, parts in rules.shard_layout(who).plan(order.positions, 0, read):
            for _, indices in parts:
                yield indices
        self.epoch += 1

    def __iter__(self) -> Iterator[Any]:
        batched = self._order.batched
        # Single indices are read in batches too, to save calls into C++. The size does not matter.
        batches = self._batches(Rules(1024, batched=batched), "sampler")
        return batches if batched else chain.from_iterable(batches)


def is_native(sampler: Any) -> bool:
    """Tells whether it is one of samestep's samplers whose order can be read directly.

    That does not hold for a subclass that overrides __iter__, which may yield other indices.
    """
    return isinstance(sampler, OrderSampler) and type(sampler).__iter__ is OrderSampler.__iter__


class SeedableRandomSampler(OrderSampler, RandomSampler):
    """A shuffle that depends only on a seed and the epoch.

    `prepare` makes one for `shuffle=True`. Used alone, it moves to the next epoch when a pass ends.

    Args:
        data_source: The dataset. Only its `len()` is used.
        replacement: Whether indices are drawn independently, and so may repeat.
        num_samples: The indices in an epoch; `len(data_source)` by default. Without replacement, a
            larger number makes one permutation follow another.
        generator: It is never drawn from. `prepare` takes its seed if there is neither a `seed` nor
            a `data_seed`.
        data_seed: The seed; `torch.initial_seed()` by default.
        order: "torch" gives the indices of accelerate's sampler of this name. "stateless" needs no
            memory, and reaches any position at once. So does "block", which also keeps reads local,
            and excludes `replacement`.
        block_size: For "block", how many neighbours make a block; 64 by default.
        window_blocks: For "block", how many blocks are shuffled together; 1,024 by default.

    Attributes:
        epoch: The epoch of the next pass over the sampler itself.
        initial_seed: The seed, from 0 to 2^64 - 1.
        num_samples: The number of indices in an epoch.
        data_source: The dataset, as given.
        replacement: Whether indices are drawn independently.
        generator: The generator, as given.
        order: "torch", "stateless" or "block".

    Raises:
        ValueError: If `order` is unknown, or a size is out of range.
        TypeError: If `data_source` has no `len()`, or another argument has the wrong type.

    Example:
        >>> sampler = samestep.SeedableRandomSampler(range(5), data_seed=0)
        >>> list(sampler) == torch.randperm(5, generator=torch.Generator().manual_seed(0)).tolist()
        True
        >>> sampler.epoch
        1
    """

    #: The default, for samplers that were pickled without it.
    _blocks: tuple[int | None, int | None] = None, None

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        data_seed: int | None = None,
        order: OrderName = "torch",
        block_size: int | None = None,
        window_blocks: int | None = None,
    ) -> None:
        who = "SeedableRandomSampler"
        choice(who, "order", order, get_args(OrderName))
        block_size = optional(who, "block_size", block_size)
        self._blocks = block_size, optional(who, "window_blocks", window_blocks)
        if order != "block" and any(self._blocks):
            raise ValueError(
                f"{who}: block_size and window_blocks belong to the order 'block'; got {order!r}. "
                "Pass order='block'."
            )
        self.data_source = data_source
        self.replacement = flag(who, "replacement", replacement)
        self._num_samples = optional(who, "num_samples", num_samples)
        self.generator = generator
        self.order = order
        OrderSampler.__init__(self, self._make_order(order), data_seed)

    def _make_order(self, name: str) -> NativeOrder:
        size = size_of("SeedableRandomSampler", self.data_source)
        options = self.replacement, self._num_samples, name, *self._blocks
        return NativeOrder("_random", size, *options)

    def _current_order(self) -> NativeOrder:
        # torch's RandomSampler follows a dataset whose size changes, so this one must too.
        if len(self.data_source) != self._order.dataset_size:
            self._order = self._make_order(self.order)
        return self._order


class WeightedSampler(OrderSampler):
    """Draws indices in proportion to their weights, from a seed and the epoch alone.

    Used alone, it moves to the next epoch when a pass ends.

    Args:
        weights: One weight for each sample, as a list, an array or a tensor. They must be finite
            and not negative, and one must be positive. They are copied.
        num_samples: The draws in an epoch.
        replacement: Whether an index may come more than once in an epoch.
        data_seed: The seed; `torch.initial_seed()` by default.

    Attributes:
        epoch: The epoch of the next pass over the sampler itself.
        initial_seed: The seed, from 0 to 2^64 - 1.
        weights: The weights. A change to them, or to the next two, counts from the next epoch that
            begins. Before you load a state, give the sampler those of the state's epoch.
        num_samples: The number of draws in an epoch.
        replacement: Whether an index may come more than once in an epoch.

    Raises:
        ValueError: If the weights break those rules, or `num_samples` is below 1 or, without
            replacement, above the number of positive weights.
        TypeError: If `weights` is not a flat sequence of numbers, or another argument has the wrong
            type.

    Example:
        >>> sampler = samestep.WeightedSampler([1, 0, 3], 2, replacement=False, data_seed=0)
        >>> sorted(sampler)
        [0, 2]
    """

    _assignable = "weights", "num_samples", "replacement"
    #: Whether the caller holds the weights, and so may change them in place.
    _has_given_weights = False

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        *,
        data_seed: int | None = None,
    ) -> None:
        self.num_samples, self.replacement = num_samples, replacement
        super().__init__(self._order_for(weights, None), data_seed)
        self.num_samples, self.replacement = self._order.arguments[1:]

    @cached_property
    def weights(self) -> Any:
        """The weights. This copy is made only if you ask for it."""
        return self._take_weights(self._order.arguments[0].clone())

    def _take_weights(self, weights: Any) -> Any:
        self._order_for(weights, self._order)
        self._has_given_weights = True
        return weights

    def _order_for(self, weights: Any, last: NativeOrder | None) -> NativeOrder:
        who = "WeightedSampler"
        count = integer(who, "num_samples", self.num_samples, 1)
        rest = count, flag(who, "replacement", self.replacement)
        values = numbers(who, "weights", weights, whole=False)
        if last and last.arguments[1:] == rest and values.equal(last.arguments[0]):
            return last
        # Copy the weights. The order pickles as its arguments, so a later change to the caller's
        # tensor would give the unpickled sampler another order.
        return NativeOrder("_weighted", values.clone(), *rest)

    def _current_order(self) -> NativeOrder:
        order = self._order
        if self._has_given_weights:
            self._order = self._order_for(self.weights, order)
        elif order.arguments[1:] != (self.num_samples, self.replacement):
            self._order = self._order_for(order.arguments[0], order)
        return self._order


class MixtureSampler(OrderSampler):
    """Mixes several sources in fixed proportions, as indices into their ConcatDataset.

    Counted from the start of epoch 0, every prefix holds each source's share to within 1.7 samples.
    Each source has its own shuffle, which carries on across epochs, so it is used up before any of
    its samples repeats. Used alone, the sampler moves to the next epoch when a pass ends.

    Args:
        sizes: The number of samples in each source.
        weights: Each source's share; they need not sum to 1. They must be finite and not negative,
            one must be positive, and that of an empty source must be 0.
        num_samples: The indices in an epoch.
        data_seed: The seed; `torch.initial_seed()` by default.
        initial_sizes: For a run whose sources have grown, the sizes that it began with. `weights`
            are then the initial ones too, and added sources come last in `sizes` and have neither.
            The new samples are used from `PreparedLoader.set_weights` on.

    Attributes:
        epoch: The epoch of the next pass over the sampler itself.
        initial_seed: The seed, from 0 to 2^64 - 1.
        num_samples: The number of indices in an epoch.
        weights: The weights. Assign others, alike on all ranks, and they count from the next epoch
            that begins. A prepared loader records that, as it does for `set_weights`.

    Raises:
        ValueError: If the weights break those rules or are not as many as the sizes, if a size
            or `num_samples` is out of range, or if a source has shrunk.
        TypeError: If `sizes` is not a flat sequence of integers, or another argument has the wrong
            type.

    Example:
        >>> sampler = samestep.MixtureSampler([1000, 50], [3, 1], num_samples=400, data_seed=0)
        >>> sum(index < 1000 for index in sampler)
        300
    """

    _assignable = ("weights",)

    def __init__(
        self,
        sizes: Any,
        weights: Any,
        num_samples: int,
        *,
        data_seed: int | None = None,
        initial_sizes: Any = None,
    ) -> None:
        who = "MixtureSampler"
        self.num_samples = integer(who, "num_samples", num_samples, 1)
        counts = numbers(who, "sizes", sizes, whole=True).clone()
        shares = numbers(who, "weights", weights, whole=False).to(torch.float64, copy=True)
        first = sizes if initial_sizes is None else initial_sizes
        initial = numbers(who, "initial_sizes", first, whole=True).clone()
        order = NativeOrder("_mixture", counts, shares, self.num_samples, initial)
        super().__init__(order, data_seed)

    @cached_property
    def weights(self) -> tuple[float, ...]:
        """The weights that were given last. It is a tuple, since only an assignment is noticed."""
        return tuple(self._order.arguments[1].tolist())

    def _take_weights(self, weights: Any) -> Any:
        shares = numbers("MixtureSampler", "weights", weights, whole=False).double().clone()
        # A loader's states know its order by the weights that it began with.
        if not self._followers:
            counts, _, *rest = self._order.arguments
            self._order = NativeOrder("_mixture", counts, shares, *rest)
        for loader in self._followers:
            loader._assign_weights(shares)
        return tuple(shares.tolist())


class TokenBudgetBatchSampler(OrderSampler):
    """Makes batches of samples of similar length that fit a budget once they are padded.

    Each sample comes once an epoch, and every epoch has equally many batches. Pass it to a
    DataLoader as `batch_sampler`; a position is then a whole batch. Used alone, it moves to the
    next epoch when a pass ends.

    Args:
        lengths: Each sample's length, as a list, an array or a tensor. They are copied.
        max_tokens: The limit on a batch's longest length times its number of samples.
        data_seed: The seed; `torch.initial_seed()` by default.

    Attributes:
        epoch: The epoch of the next pass over the sampler itself.
        initial_seed: The seed, from 0 to 2^64 - 1.
        max_tokens: The limit on a batch's longest length times its number of samples.

    Raises:
        ValueError: If `lengths` is empty, a length is not from 0 to `max_tokens`, or `max_tokens`
            is out of range.
        TypeError: If `lengths` is not a flat sequence of integers, or another argument has the
            wrong type.

    Example:
        >>> sampler = samestep.TokenBudgetBatchSampler([5, 90, 7, 80], max_tokens=200, data_seed=0)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 2], [1, 3]]
    """

    def __init__(self, lengths: Any, max_tokens: int, *, data_seed: int | None = None) -> None:
        who = "TokenBudgetBatchSampler"
        self.max_tokens = integer(who, "max_tokens", max_tokens, 1)
        counts = numbers(who, "lengths", lengths, whole=True).clone()
        super().__init__(NativeOrder("_token_budget", counts, self.max_tokens), data_seed)
