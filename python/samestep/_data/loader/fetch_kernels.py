"""Whose CPU kernels compute a loader's samples."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from samestep._native import ops


@dataclass
class FetchKernels:
    """All parts of a loader share one of these, so that a loaded state can change it for all."""

    #: Whether they are the portable ones. Otherwise they are torch's, even under a guard.
    portable: bool

    def take_over(self) -> int | None:
        """Makes the calling thread compute with them, and returns what its choice was before."""
        return ops._take_fetch_kernels(self.portable)

    def in_force(self) -> AbstractContextManager[None]:
        """Returns a context in which the calling thread computes with them."""
        return _InForce(self)


class _InForce:
    """Each batch enters one, and a class costs a fraction of what `contextmanager` does."""

    def __init__(self, kernels: FetchKernels) -> None:
        self._kernels = kernels

    def __enter__(self) -> None:
        self._before = self._kernels.take_over()

    def __exit__(self, *error: object) -> None:
        ops._set_own_kernels(self._before)
