"""Traces of Python programs. C++ writes and compares them."""
