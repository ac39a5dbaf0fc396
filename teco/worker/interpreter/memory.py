"""The buffers and pointers that a launch is given."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False)
class Buffer:
    """One whole storage. Arguments that share a storage share one Buffer."""

    name: str
    address: int
    nbytes: int
    data: np.ndarray[Any, Any] | None  # a writable uint8 view, or None if it has no contents


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset_bytes: int = 0


Argument = Pointer | int | float | bool
