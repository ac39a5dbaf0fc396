"""Finds and ranks what the store knows, for `teco query` and for a new run."""
