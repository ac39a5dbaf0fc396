"""Finds a kernel file's knobs (block sizes, `num_warps`, `num_stages`), and writes other values for them."""

from teco.tools.knobs.finder import find_knobs
from teco.tools.knobs.knob import Knob, Knobs

__all__ = ["Knob", "Knobs", "find_knobs"]
