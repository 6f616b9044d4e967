"""Keeps models equal on all ranks, whatever their forward pass writes to them."""
