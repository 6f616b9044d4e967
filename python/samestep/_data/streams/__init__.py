"""The feeds of iterable datasets: whole streams, and streams split into lanes."""
