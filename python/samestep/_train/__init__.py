"""Gradients that do not depend on the number of ranks, and checkpoints."""
