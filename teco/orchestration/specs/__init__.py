"""Specs that TECO or a model writes for a file that has no workload."""
