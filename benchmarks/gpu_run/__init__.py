"""Everything that only a real GPU can tell, in parts of under eight minutes. docs/gpu.md describes it."""
