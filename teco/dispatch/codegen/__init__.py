"""Writes the emitted module, its patch and its tests."""
