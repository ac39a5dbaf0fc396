"""Records the calls that a real program makes, and writes a spec from them."""
