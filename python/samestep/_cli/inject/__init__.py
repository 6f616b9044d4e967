"""`samestep check` puts this folder on PYTHONPATH, for its sitecustomize."""
