"""The guard against nondeterministic kernels, and traces that compare two runs."""
