"""Samplers and prepared loaders."""
