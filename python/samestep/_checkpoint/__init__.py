"""Checkpoints of Python objects."""
