"""Parses the text of Triton's IR into a tree."""
