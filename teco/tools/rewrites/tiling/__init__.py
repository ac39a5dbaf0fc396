"""The rewrite that loops over a row which one block held. Start at rows.py."""
