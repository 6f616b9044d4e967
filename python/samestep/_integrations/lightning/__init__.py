"""The adapter for Lightning. Start at strategy.py."""
