"""Turns all of Inductor's code for one graph into plain Triton, which needs nothing of Inductor to run."""
