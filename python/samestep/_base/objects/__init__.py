"""Looks into the caller's objects, for the generators and the state that they keep."""
