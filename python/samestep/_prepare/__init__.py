"""prepare(), which builds the loader that a DataLoader's settings call for."""
