"""The feed of a map-style dataset, which is read by index."""
