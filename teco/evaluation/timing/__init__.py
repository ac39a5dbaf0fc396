"""Decides whether a difference in time is a real gain."""
