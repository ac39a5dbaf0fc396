"""Everything that only a real GPU can tell, in nine minutes. docs/environments.md describes it."""
