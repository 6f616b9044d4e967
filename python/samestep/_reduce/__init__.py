"""GradientReducer, which calls the caller's loss function. The sums are made in C++."""

from samestep._reduce.reducer import GradientReducer

__all__ = ["GradientReducer"]
