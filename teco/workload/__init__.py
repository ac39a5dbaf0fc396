"""Finds a kernel file's workload, from a spec, from recorded calls, or from Inductor's output."""
