"""Traces of Python programs. C++ writes and compares them."""

from samestep._trace.context import trace

__all__ = ["trace"]
