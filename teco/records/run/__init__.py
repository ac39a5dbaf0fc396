"""The records of one run: its journal, the state rebuilt from it, strategies and model calls."""
