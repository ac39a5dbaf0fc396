"""A marimo notebook on the knowledge store. It needs the `notebook` extra."""

from pathlib import Path

NOTEBOOK = Path(__file__).with_name("explore.py")
