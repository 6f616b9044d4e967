"""The prepared loader, and what it needs for any kind of dataset."""
