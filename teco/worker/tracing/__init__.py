"""Traces a call: its launches, its torch operators and its effects."""
