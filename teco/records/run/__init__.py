"""The records of one run: its journal, the state that the journal adds up to, strategies and model calls."""
