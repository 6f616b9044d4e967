"""Checks the options for loading, and applies them to the loaders of a framework."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import torch
from torch.utils.data import DataLoader

from samestep._checks import choice, flag, optional, seed_of
from samestep._group import choose_device, join
from samestep._loader.loader import PreparedLoader
from samestep._loader.options import Options
from samestep._prepare.build import build_loader
from samestep._samplers.samplers import OrderName


def checked_options(
    who: str,
    *,
    seed: Any,
    order: Any,
    rng: Any,
    lanes: Any,
    dispatch_batches: Any,
    check: Any,
    device: Any,
    use_seedable_sampler: Any = True,
    split_batches: Any = False,
    even_batches: Any = True,
    slice_fn_for_dispatch: Any = None,
    seed_steps: Any = False,
    on_error: Any = "raise",
    max_skipped: Any = 0.05,
) -> Options:
    """Checks the options of prepare() that are about loading."""
    choice(who, "order", order, get_args(OrderName))
    choice(who, "on_error", on_error, ("raise", "skip"))
    if isinstance(max_skipped, bool) or not isinstance(max_skipped, Real):
        raise TypeError(
            f"{who}: max_skipped must be a number; got {max_skipped!r:.80}. Pass 0.05 for 5%."
        )
    choice(who, "rng", rng, ("sample", "batch", None))
    options = Options(
        seed=None if seed is None else seed_of(who, "seed", seed),
        order=order,
        use_seedable_sampler=flag(who, "use_seedable_sampler", use_seedable_sampler),
        split_batches=flag(who, "split_batches", split_batches),
        even_batches=flag(who, "even_batches", even_batches),
        dispatch_batches=flag(who, "dispatch_batches", dispatch_batches),
        slice_fn=slice_fn_for_dispatch,
        rng=rng,
        seed_steps=flag(who, "seed_steps", seed_steps),
        device=choose_device(device),
        lanes=optional(who, "lanes", lanes, 2**20),
        check=flag(who, "check", check),
        on_error=on_error,
        max_skipped=float(max_skipped),
    )
    if options.slice_fn is not None and not (dispatch_batches and callable(options.slice_fn)):
        raise ValueError(
            "prepare: slice_fn_for_dispatch must be a function, with dispatch_batches=True; got "
            f"{slice_fn_for_dispatch!r} and {dispatch_batches}. Pass both or neither."
        )
    return options


@dataclass(frozen=True)
class LoaderMaker:
    """Its calls are collective. `seed` is the framework's; one in the options comes first."""

    options: Options

    def _make(
        self, loader: DataLoader[Any], seed: int, device: torch.device, trains: bool, **changes: Any
    ) -> PreparedLoader:
        if isinstance(loader, PreparedLoader):
            return loader
        seed = seed % 2**64 if self.options.seed is None else self.options.seed
        options = self.options._replace(seed=seed, device=device, seed_steps=trains, **changes)
        return build_loader(loader, options, join("prepare", None, device))

    def __call__(self, loader: DataLoader[Any], seed: int, device: torch.device) -> PreparedLoader:
        """Prepares a loader for training. Callbacks may draw between steps, so those are seeded."""
        return self._make(loader, seed, device, trains=True)

    def for_evaluation(
        self, loader: DataLoader[Any], seed: int, device: torch.device
    ) -> PreparedLoader:
        """Prepares a loader without the options that are about the training data."""
        return self._make(
            loader,
            seed,
            device,
            trains=False,
            order="torch",
            on_error="raise",
            lanes=None,
            dispatch_batches=False,
        )
