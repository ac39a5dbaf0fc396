"""Number formats: how values are held, rounded and stored.

Floats narrower than 32 bits are held as the float32 of the same value, since numpy lacks most of them and
its float16 is slow. Integers are held signed, as the IR leaves signedness to each op.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.parsing.nodes import bit_width

# A numpy scalar that stands for every lane, or an array with an axis for programs and then one for each
# dimension of the block. Any axis may have length 1 in place of its full length: broadcasts are lazy.
Array: TypeAlias = Any
Operation: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class FloatFormat:
    name: str
    mantissa_bits: int
    min_exponent: int  # of normal numbers
    largest: float
    saturates: bool = False  # conversions to fp8 clamp to the largest finite value

    def holds(self, other: "FloatFormat") -> bool:
        return self.mantissa_bits >= other.mantissa_bits and self.largest >= other.largest


FLOATS = {
    "f64": FloatFormat("float64", 52, -1022, float(np.finfo(np.float64).max)),
    "f32": FloatFormat("float32", 23, -126, float(np.finfo(np.float32).max)),
    "f16": FloatFormat("float16", 10, -14, 65504.0),
    "bf16": FloatFormat("bfloat16", 7, -126, (2 - 2.0**-7) * 2.0**127),
    "f8E4M3FN": FloatFormat("float8_e4m3fn", 3, -6, 448.0, saturates=True),
    "f8E5M2": FloatFormat("float8_e5m2", 2, -14, 57344.0, saturates=True),
}
FLOATS["f8E4M3FNUZ"] = FLOATS["f8E4M3FN"]  # how Triton 3.0 and 3.1 spell NVIDIA's e4m3
TF32 = FloatFormat("tf32", 10, -126, (2 - 2.0**-10) * 2.0**127)

SIGNED: dict[int, Any] = {1: np.bool_, 8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}
UNSIGNED: dict[int, Any] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
TO_INTEGER: dict[str, Operation] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_SMALL = 1024  # below this many lanes, the number of numpy calls matters more than the cost per lane


def identity(value: Array) -> Array:
    return value


def dtype_of(element: str) -> Any:
    """The numpy type that holds values of an IR type."""
    if element in FLOATS:
        return np.float64 if element == "f64" else np.float32
    if element.startswith("i") and bit_width(element) in SIGNED:
        return SIGNED[bit_width(element)]
    raise UnsupportedKernel(f"the type {element} is not supported")


def is_narrow(element: str) -> bool:
    return element in FLOATS and bit_width(element) < 32


def unsigned(value: Array) -> Array:
    return value if value.dtype == np.bool_ else value.view(UNSIGNED[8 * value.itemsize])


def round_to(value: Array, target: FloatFormat, mode: str = "rn") -> Array:
    """Rounds once to any format of at most 32 bits, in one of the modes of TO_INTEGER."""
    exact = value.astype(np.float64)
    exponent = np.maximum(np.frexp(exact)[1] - 1, target.min_exponent) - target.mantissa_bits
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(exact, -exponent)), exponent)
    clamped = np.clip(rounded, -target.largest, target.largest)
    if not target.saturates:
        away = {"rn": True, "rz": False, "rd": exact < 0, "ru": exact > 0}[mode]
        clamped = np.where((clamped != rounded) & (away | np.isinf(exact)), exact * np.inf, clamped)
    return clamped.astype(np.float32)


def _round_to_half(value: Array) -> Array:
    if value.size < _SMALL:
        return value.astype(np.float16).astype(np.float32)
    # Adding a number whose last place is float16's at this magnitude makes the adder do the rounding.
    magic = (value.view(np.int32) & 0x7F800000).view(np.float32)
    np.clip(magic, np.float32(2.0**-14), np.float32(2.0**16), out=magic)
    magic *= np.float32(1.5 * 2**13)
    rounded = value + magic
    rounded -= magic
    rounded *= np.float32(2.0**112)  # overflows exactly where float16 does
    rounded *= np.float32(2.0**-112)
    bits = rounded.view(np.int32)
    bits |= value.view(np.int32) & np.int32(-(2**31))  # zero keeps its sign
    return rounded


def _round_to_bfloat(value: Array) -> Array:
    bits = value.view(np.uint32)
    rounded = (bits >> np.uint32(16)) & np.uint32(1)
    rounded += bits
    rounded += np.uint32(0x7FFF)
    rounded &= np.uint32(0xFFFF0000)
    is_nan = value != value
    if np.count_nonzero(is_nan):
        return np.where(is_nan, np.float32("nan"), rounded.view(np.float32))
    return rounded.view(np.float32)


def rounder(element: str) -> Operation:
    """Rounds a float32 result to the nearest value of a float type, ties to even."""
    if not is_narrow(element):
        return identity
    fast = {"f16": _round_to_half, "bf16": _round_to_bfloat}
    return fast.get(element, lambda value: round_to(value, FLOATS[element]))


def to_float(value: Array, element: str, mode: str = "rn") -> Array:
    """Converts floats or integers of any width, with a single rounding."""
    if element == "f64" or (element == "f32" and mode == "rn"):
        return value.astype(dtype_of(element))
    if mode == "rn" and (value.dtype == np.float32 or value.itemsize < 4):
        return rounder(element)(value.astype(np.float32, copy=False))
    return round_to(value, FLOATS[element], mode)


def to_integer(value: Array, bits: int, is_signed: bool) -> Array:
    """Truncates as the hardware does: it saturates, NaN gives 0, and 8 bits are cut from 16."""
    target = (SIGNED if is_signed else UNSIGNED)[max(bits, 16)]
    limits = np.iinfo(target)
    result = value.astype(target)
    if np.count_nonzero((value > float(limits.min) - 1) & (value < float(limits.max))) != value.size:
        result = np.where(value >= float(limits.max), target(limits.max), result)
        result = np.where(value <= float(limits.min), target(limits.min), result)
        result = np.where(value != value, target(0), result)
    return result.astype(SIGNED[bits], copy=False)


@cache
def _values_by_code(element: str) -> Array:
    if element == "f16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if element == "f8E5M2":
        return _values_by_code("f16")[::256].copy()
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10).astype(np.float32)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive])


@cache
def _codes_by_leading_bits(element: str) -> Array:
    """The top 16 bits of a float32 tell all fp8 values apart. What is not listed is a NaN."""
    codes = np.full(1 << 16, 0x7F, np.int8)
    codes[_values_by_code(element).view(np.uint32) >> 16] = np.arange(256, dtype=np.uint8).view(np.int8)
    return codes


def storage_of(element: str) -> Any:
    """The integer type with the size of a value in memory."""
    dtype_of(element)
    return SIGNED[max(bit_width(element), 8)]


@cache
def decoder(element: str) -> Operation:
    """From the bits, as a signed integer, to the value."""
    dtype = dtype_of(element)
    if element == "bf16":
        return lambda bits: (bits.astype(np.int32) << np.int32(16)).view(np.float32)
    if is_narrow(element):
        table = _values_by_code(element)
        return lambda bits: table.take(unsigned(bits))
    if element == "i1":
        return lambda bits: bits != 0
    return (lambda bits: bits.view(dtype)) if element in FLOATS else identity


@cache
def encoder(element: str) -> Operation:
    """From a value that the type holds exactly to its bits, as a signed integer."""
    storage = storage_of(element)
    if element == "f16":
        return lambda value: value.astype(np.float16).view(np.int16)
    if element == "bf16":
        return lambda value: (value.view(np.int32) >> np.int32(16)).astype(np.int16)
    if is_narrow(element):
        table = _codes_by_leading_bits(element)
        return lambda value: table.take(value.view(np.uint32) >> np.uint32(16))
    return lambda value: value.view(storage)


def scalar(number: float, element: str) -> Array:
    """A Python number as a value of an IR type: floats round and integers wrap."""
    if element in FLOATS:
        with np.errstate(all="ignore"):
            return to_float(np.float64(number), element)[()]
    return np.uint64(int(number) % 2**64).astype(dtype_of(element))
