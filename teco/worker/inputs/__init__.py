"""Finds the target function, and builds and describes its arguments."""
