"""The `samestep` command."""
