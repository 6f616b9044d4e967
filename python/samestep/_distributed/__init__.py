"""The ranks that work together, and what they must do at the same moment."""
