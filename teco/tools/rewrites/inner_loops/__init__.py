"""Rewrites that make a loop do less, in the same programs."""
