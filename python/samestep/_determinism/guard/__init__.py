"""Turns on torch's deterministic settings, and lists the ops that defeat them."""
