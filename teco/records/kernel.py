"""Records about a kernel's code: source locations, losses of precision and undefined behaviour."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

_LINE_INFORMATION = re.compile(r"^\s*(\.loc|\.file|\$L__tmp|//).*\n|\.section\s+\.debug[\s\S]*", re.MULTILINE)
GRID_AXIS = "grid axis"  # with its number, the name of a LaunchValue
GuardKind = Literal["branch", "mask", "select", "clamp", "comparison"]


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str = ""


@dataclass(frozen=True)
class LaunchValue:
    """An integer or a flag that a launch is given."""

    kernel: str
    kind: Literal["constexpr", "scalar", "grid"]
    name: str
    value: bool | int | str


@dataclass(frozen=True)
class LossyStep:
    """A place where a kernel computes in less than float64, other than rounding a value to store it."""

    kind: Literal["arithmetic", "cast", "dot_input", "accumulator"]
    format: str  # "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", ...; "float16x2" is a high and a low part
    line: int = 0


@dataclass(frozen=True)
class IntegerSum:
    """A place where a kernel adds up integers that it has loaded."""

    is_exact: bool  # or else it is made in floats that round it
    is_scaled: bool  # loaded floats enter its terms too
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


@dataclass(frozen=True)
class Guard:
    """A comparison or clamp in a kernel, and which ways it went. A clamp is true where it changes a value."""

    kind: GuardKind
    place: Location
    column: int
    code: str  # its line
    was_true: bool = False
    was_false: bool = False
    on_data: bool = False  # it depends on what tensors hold, and not on sizes alone
    tensors: tuple[str, ...] = ()  # the call's arguments among those tensors
    on_floats: bool = False
    is_direct: bool = False  # it compares a value just as it was loaded
    values: tuple[float, ...] = ()  # those on both sides of its threshold


@dataclass(frozen=True)
class FalseHint:
    """A promise to the compiler that did not hold. On a real GPU it gives wide loads from wrong addresses."""

    code: str  # its line, by which it is recognised in a rewrite
    message: str
