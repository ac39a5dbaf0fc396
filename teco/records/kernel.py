"""Records about a kernel's code: source locations, losses of precision and undefined behaviour."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

_LINE_INFORMATION = re.compile(r"^\s*(\.loc|\.file|\$L__tmp|//).*\n|\.section\s+\.debug[\s\S]*", re.MULTILINE)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str = ""


@dataclass(frozen=True)
class LossyStep:
    """A place where a kernel computes in less than float64, other than rounding a value to store it."""

    kind: Literal["arithmetic", "cast", "dot_input", "accumulator"]
    format: str  # "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", ...
    line: int = 0


@dataclass(frozen=True)
class Hazard:
    """An out-of-bounds access, index overflow or data race seen in a run, even if its results were right."""

    kind: Literal["out_of_bounds", "int32_overflow", "race"]
    message: str  # names the kernel, the argument and the program
    line: int = 0


def bare_ptx(ptx: str) -> str:
    """The PTX without comments and source line information."""
    return _LINE_INFORMATION.sub("", ptx)


def binary_of(ptx: str) -> str:
    """The value of `Launch.binary`."""
    return hashlib.sha256(bare_ptx(ptx).encode()).hexdigest()[:16]
