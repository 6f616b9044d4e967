"""Thin wrappers round the private names of other libraries, with one file for each."""
