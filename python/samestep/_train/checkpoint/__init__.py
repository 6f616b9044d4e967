"""Checkpoints of Python objects. C++ writes and reads the files."""
