"""Turns the output code of torch.compile's Inductor into a kernel file and its spec, without executing it."""
