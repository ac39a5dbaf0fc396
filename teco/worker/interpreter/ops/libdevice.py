"""NVIDIA's libdevice, by symbol. Approximate functions get accurate values."""

import math
import operator
import re
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np

from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import (
    TO_INTEGER,
    Array,
    Operation,
    dtype_of,
    identity,
    to_float,
    to_integer,
    unsigned,
)
from teco.worker.interpreter.parsing.nodes import Op

_ERF_STEPS = 256  # table entries per unit
_CONVERSION = re.compile(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzdu])")
_DIRECTED = re.compile(r"(?:[fd](add|sub|mul|div|rcp|sqrt|rsqrt)|(fma)f?)_(r[nzdu])")


def _wide(value: Array) -> Array:
    return value.astype(np.float64)


def _lane_by_lane(function: Callable[[float], float]) -> Operation:
    def guarded(value: float) -> float:
        try:
            return function(value)
        except OverflowError:
            return math.inf
        except ValueError:
            return math.nan

    return lambda value: np.vectorize(guarded, otypes=[np.float64])(_wide(value))


def _in_double(function: Operation) -> Operation:
    return lambda *values: function(*map(_wide, values)).astype(values[0].dtype)


@cache
def _erf_table() -> tuple[Array, Array]:
    points = np.arange(4 * _ERF_STEPS + 1) / _ERF_STEPS
    return _lane_by_lane(math.erf)(points), 2 / math.sqrt(math.pi) * np.exp(-points * points)


def _erf(value: Array) -> Array:
    """GELU makes this common, so float32 takes a Taylor step from a table instead of a call per lane."""
    if value.dtype == np.float64:
        return _lane_by_lane(math.erf)(value)
    heights, slopes = _erf_table()
    x = np.minimum(_wide(np.abs(value)), 4.0)
    nearest = np.rint(x * _ERF_STEPS)
    index, point = np.fmax(nearest, 0).astype(np.intp), nearest / _ERF_STEPS
    step = x - point
    series = step * (1 - step * (point - step * (2 * point * point - 1) / 3))
    return np.copysign((heights.take(index) + slopes.take(index) * series).astype(np.float32), value)


def _normal_quantile(p: float) -> float:
    if p in (0, 1):
        return math.copysign(math.inf, p - 0.5)
    return NormalDist().inv_cdf(p)


def _inverse_erf(y: float) -> float:
    if abs(y) < 1e-4:  # 1 - y would lose the digits
        return math.sqrt(math.pi) / 2 * (y + math.pi * y**3 / 12)
    return math.copysign(_normal_quantile((1 - abs(y)) / 2) / math.sqrt(2), y)


def _scaled_erfc(x: float) -> float:
    if x < 25:
        return math.exp(x * x) * math.erfc(x)
    t = 1 / (2 * x * x)  # erfc underflows here, where its asymptotic series is already exact
    return (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t))))) / (x * math.sqrt(math.pi))


def _round_half_away(value: Array) -> Array:
    whole = np.trunc(value)
    return np.copysign(np.abs(whole) + (np.abs(value - whole) >= 0.5), value)


def _exponent(value: Array) -> Array:
    ordinary = np.isfinite(value) & (value != 0)
    return np.where(ordinary, np.frexp(value)[1] - 1, np.log2(np.abs(value)))


def _norm(*values: Array) -> Array:
    return np.sqrt(sum(_wide(value) ** 2 for value in values))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    wide = np.longdouble if a.dtype == np.float64 else np.float64
    return (a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(a.dtype)


def multiply_high_unsigned(a: Array, b: Array) -> Array:
    x, y = unsigned(a).astype(np.uint64), unsigned(b).astype(np.uint64)
    half, low = np.uint64(32), np.uint64(0xFFFFFFFF)
    if a.itemsize == 4:
        return (x * y >> half).astype(np.int32)
    carried = (x >> half) * (y & low) + ((x & low) * (y & low) >> half)
    middle = (x & low) * (y >> half) + (carried & low)
    return ((x >> half) * (y >> half) + (carried >> half) + (middle >> half)).view(np.int64)


def _multiply_high(a: Array, b: Array) -> Array:
    return multiply_high_unsigned(a, b) - (a < 0) * b - (b < 0) * a


def _bits(value: Array) -> Array:
    """The bits along a new last axis, lowest first."""
    positions = np.arange(8 * value.itemsize, dtype=value.dtype)
    return (np.asarray(value)[..., None] >> positions) & 1


def _leading_zeros(value: Array) -> Array:
    return (np.cumsum(_bits(value)[..., ::-1], axis=-1) == 0).sum(axis=-1)


def _reverse_bits(value: Array) -> Array:
    return (_bits(value)[..., ::-1] << np.arange(8 * value.itemsize, dtype=value.dtype)).sum(axis=-1)


def permute_bytes(low: Array, high: Array, selectors: Array, *, extend_signs: bool = False) -> Array:
    source = unsigned(low).astype(np.int64) | (high.astype(np.int64) << 32)
    result: Array = np.int64(0)
    for place in range(4):
        selector = selectors.astype(np.int64) >> (4 * place)
        byte = (source >> (8 * (selector & 7))) & 0xFF
        if extend_signs:
            byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
        result = result | (byte << (8 * place))
    return result.astype(np.int32)


def _long(value: Array) -> Array:
    return value.astype(np.int64)


_SAME_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sqrt cbrt floor ceil trunc rint "
    "fabs fmod fmax fmin hypot copysign nextafter ldexp isnan isinf isfinite signbit"
)
# Without the "f" of the float32 symbol.
REAL_FUNCTIONS: dict[str, Operation] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *values: 1 / _norm(*values)),
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "rcbrt": lambda x: np.reciprocal(np.cbrt(x)),
    "exp10": lambda x: 10.0 ** _wide(x),
    "pow": _in_double(np.power),
    "powi": _in_double(np.power),
    "sinpi": lambda x: np.where(x == np.rint(x), 0 * x, np.sin(np.pi * np.fmod(_wide(x), 2))),
    "cospi": lambda x: np.sin(np.pi * (0.5 - np.abs(_wide(x) - 2 * np.rint(x / 2)))),
    "erf": _erf,
    "erfc": _lane_by_lane(math.erfc),
    "erfcx": _lane_by_lane(_scaled_erfc),
    "erfinv": _lane_by_lane(_inverse_erf),
    "erfcinv": _lane_by_lane(lambda y: -_normal_quantile(y / 2) / math.sqrt(2)),
    "normcdf": _lane_by_lane(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _lane_by_lane(_normal_quantile),
    "lgamma": _lane_by_lane(lambda x: math.inf if x <= 0 and x.is_integer() else math.lgamma(x)),
    "tgamma": _lane_by_lane(lambda x: math.copysign(math.inf, x) if x == 0 else math.gamma(x)),
    "cyl_bessel_i0": _in_double(np.i0),
    "nearbyint": np.rint,
    "round": _round_half_away,
    "llrint": lambda x: to_integer(np.rint(x), 64, True),
    "llround": lambda x: to_integer(_round_half_away(x), 64, True),
    "scalbn": np.ldexp,
    "logb": _exponent,
    "ilogb": lambda x: to_integer(np.where(x != x, -np.inf, _exponent(x)), 32, True),
    "fdim": lambda a, b: np.where(a <= b, 0, a - b),
    "remainder": _in_double(lambda a, b: np.where(np.isinf(b), a, a - b * np.rint(a / b))),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdivide": operator.truediv,
    "fma": fused_multiply_add,
    "finite": np.isfinite,
}
BIT_FUNCTIONS: dict[str, Operation] = {
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("clz", "clzll"), _leading_zeros),
    **dict.fromkeys(("popc", "popcll"), lambda x: _bits(x).sum(axis=-1)),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: 8 * x.itemsize - _leading_zeros(x & -x)),
    **dict.fromkeys(("brev", "brevll"), _reverse_bits),
    **dict.fromkeys(("mulhi", "mul64hi"), _multiply_high),
    **dict.fromkeys(("umulhi", "umul64hi"), multiply_high_unsigned),
    **dict.fromkeys(("float_as_int", "float_as_uint"), lambda x: x.view(np.int32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: x.view(np.float32)),
    "double_as_longlong": lambda x: x.view(np.int64),
    "longlong_as_double": lambda x: x.view(np.float64),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda high, low: (_long(high) << 32 | _long(unsigned(low))).view(np.float64),
    "byte_perm": permute_bytes,
    "mul24": lambda a, b: (_long(a) << 40 >> 40) * (_long(b) << 40 >> 40),
    "umul24": lambda a, b: (_long(a) & 0xFFFFFF) * (_long(b) & 0xFFFFFF),
    "hadd": lambda a, b: (_long(a) + _long(b)) >> 1,
    "rhadd": lambda a, b: (_long(a) + _long(b) + 1) >> 1,
    "uhadd": lambda a, b: (_long(unsigned(a)) + _long(unsigned(b))) >> 1,
    "urhadd": lambda a, b: (_long(unsigned(a)) + _long(unsigned(b)) + 1) >> 1,
    "sad": lambda a, b, c: np.abs(_long(a) - _long(b)) + c,
    "usad": lambda a, b, c: np.abs(_long(unsigned(a)) - _long(unsigned(b))) + c,
}
BASIC_ARITHMETIC: dict[str, Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    **{name: REAL_FUNCTIONS[name] for name in ("sqrt", "rsqrt", "fma")},
}


def _conversion(source: str, target: str, mode: str, op: Op) -> Operation:
    result = op.result.type
    if result.is_float:
        read = unsigned if source.startswith("u") else identity
        return lambda value: to_float(read(value), result.element, mode)
    return lambda value: to_integer(TO_INTEGER[mode](value), result.bits, not target.startswith("u"))


def _find(name: str, op: Op) -> Operation | None:
    if match := _CONVERSION.fullmatch(name):
        return _conversion(match[1], match[2], match[3], op)
    if match := _DIRECTED.fullmatch(name):
        operation, mode = BASIC_ARITHMETIC[match[1] or match[2]], match[3]
        if op.result.type.element == "f64":
            return operation if mode == "rn" else None
        return lambda *values: to_float(operation(*map(_wide, values)), "f32", mode)
    name = name.removeprefix("fast_")
    without_suffix = name[:-1] if name.endswith(("f", "d")) else name
    return BIT_FUNCTIONS.get(name) or REAL_FUNCTIONS.get(name) or REAL_FUNCTIONS.get(without_suffix)


def build(op: Op) -> Operation:
    symbol = op.attributes.get("symbol", "")
    function = _find(symbol.removeprefix("__nv_"), op)
    if function is None:
        raise UnsupportedKernel(f"the external function {symbol} is not supported")
    dtype = dtype_of(op.result.type.element)
    return lambda *operands: function(*operands).astype(dtype, copy=False)
