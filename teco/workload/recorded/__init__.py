"""From the calls of a real program to a spec."""
