"""The prepared loader, and how it fetches from a map-style dataset."""
