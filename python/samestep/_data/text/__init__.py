"""Token files, packing and collating, for language models."""
