"""What the adapters for transformers and Lightning share."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from samestep._checks import signed
from samestep._guard import deterministic
from samestep._native import ops
from samestep._warning import Warner, warn


def check_framework(
    who: str, package: str, tested: str, hooks: Mapping[Any, Sequence[str]]
) -> None:
    """Refuses a framework that lacks a hook, and warns of a major version that was never tested.

    `hooks` has the names of the methods and attributes that the adapter needs of each object.
    """
    version = import_module(package).__version__
    for owner, names in hooks.items():
        for name in (name for name in names if not hasattr(owner, name)):
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(
                f"{who}: {package} {version} has no {kind.__name__}.{name}, which samestep needs. "
                f"Install {package} {tested}, or upgrade samestep."
            )
    if version.split(".")[0] != tested.split(".")[0]:
        warn(
            f"samestep: it was tested with {package} {tested}, and this is {version}, whose loop "
            "may differ. Compare a short run on one and on two ranks, or install that version."
        )


def refuse_any(who: str, refusals: Mapping[str, tuple[Any, str]]) -> None:
    """Raises ValueError for the first thing that is present, with its remedy."""
    for name, (present, remedy) in refusals.items():
        if present:
            raise ValueError(
                f"{who}: {name} cannot give the same weights on any number of ranks. {remedy}"
            )


#: Lightning's launcher sets this variable in the first fit(), which must not change a second.
_THREADS_WERE_GIVEN = "OMP_NUM_THREADS" in os.environ


def threads_are_chosen() -> bool:
    """Whether the program has settled its thread count."""
    return _THREADS_WERE_GIVEN or torch.are_deterministic_algorithms_enabled()


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def repeatable_kernels(device: torch.device, chosen: bool) -> AbstractContextManager[Any]:
    """Returns the context in which a framework trains. `chosen` is threads_are_chosen().

    Launchers give each rank fewer threads the more ranks there are, and that would change the bits
    on the CPU. One thread needs no guard, since it leaves nothing to race.
    """
    if torch.are_deterministic_algorithms_enabled():
        return nullcontext()
    if device.type == "cpu" and (not chosen or torch.get_num_threads() == 1):
        return _one_thread()
    return deterministic()


def _collectives() -> int:
    """How many collectives the default process group has started."""
    group: Any = dist.group.WORLD
    return 0 if group is None or group.size() == 1 else int(group._get_sequence_number_for_group())


class Quiet:
    """Warns if the caller's code communicates between begin() and end(), within a micro-batch.

    It cannot tell for a `sharded` model, which communicates by itself.
    """

    def __init__(self, sharded: bool = False) -> None:
        self._warn, self._before, self._sharded = Warner(), 0, sharded

    def begin(self) -> None:
        self._before = _collectives()

    def end(self) -> None:
        if _collectives() != self._before and not self._sharded:
            self._warn(
                "collective",
                "samestep: a micro-batch has communicated with other ranks. Which micro-batches "
                "meet there depends on the number of ranks, and ranks with unequally many would "
                "wait for ever. Gather metrics outside the step, and use backward_joint for a "
                "contrastive loss.",
            )


def key_device_too(device: torch.device) -> None:
    """Gives a GPU's generator the key that `seed_steps` has just given the CPU's."""
    if device.type != "cpu":
        ops._key_generators(device, signed(torch.initial_seed()))
