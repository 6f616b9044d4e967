"""Samplers, and the prepared loader. build.py puts a loader together from the folders here."""
