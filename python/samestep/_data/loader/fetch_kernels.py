"""Whose CPU kernels compute a loader's samples."""

from collections.abc import Iterator
from contextlib import contextmanager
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

    @contextmanager
    def in_force(self) -> Iterator[None]:
        before = self.take_over()
        try:
            yield
        finally:
            ops._set_own_kernels(before)
