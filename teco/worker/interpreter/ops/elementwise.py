"""Constants, arithmetic, comparisons and casts."""

import operator
import re

import numpy as np

from teco.worker.interpreter import number_formats as formats
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import FLOATS, SIGNED, Array, Operation, identity, unsigned
from teco.worker.interpreter.ops import libdevice
from teco.worker.interpreter.parsing.nodes import Op


def _divide_toward_zero(a: Array, b: Array) -> Array:
    if a.ndim == 0 and b.ndim == 0 and a >= 0 and b > 0:
        return a // b
    return (a - np.fmod(a, b)) // b


def _as_unsigned(operation: Operation) -> Operation:
    return lambda a, b: operation(unsigned(a), unsigned(b)).view(a.dtype)


def _signed(value: Array) -> Array:
    return -value.astype(np.int8) if value.dtype == np.bool_ else value


INTEGER_OPS: dict[str, Operation] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _divide_toward_zero,
    "arith.divui": _as_unsigned(operator.floordiv),
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.remsi": np.fmod,
    "arith.remui": _as_unsigned(operator.mod),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.shrui": _as_unsigned(operator.rshift),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.minui": _as_unsigned(np.minimum),
    "math.absi": np.abs,
    "tt.mulhiui": libdevice.multiply_high_unsigned,
}
# Results of these are always one of the operands, or need no more bits than they do.
EXACT_FLOAT_OPS: dict[str, Operation] = {
    "arith.negf": operator.neg,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.trunc": np.trunc,
    "math.copysign": np.copysign,
}
ROUNDED_FLOAT_OPS: dict[str, Operation] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.remf": np.fmod,
    "tt.precise_divf": operator.truediv,
    "tt.precise_sqrt": np.sqrt,
    "math.fma": libdevice.fused_multiply_add,
    **{
        f"math.{name}": libdevice.REAL_FUNCTIONS[name]
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "rsqrt", "erf")
    },
}
RELATIONS: dict[str, Operation] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERED: dict[str, Operation] = {
    **RELATIONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "rd": lambda a, b: (a == a) & (b == b),
}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "no": "rd"}


def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    if condition.ndim == 0:
        return if_true if condition else if_false
    return np.where(condition, if_true, if_false)


def build_select(op: Op) -> Operation:
    if op.operands[0].type.shape or not op.result.type.shape:
        return select
    per_program = (-1,) + (1,) * len(op.result.type.shape)  # one condition chooses between whole blocks
    return lambda condition, a, b: select(condition.reshape(per_program) if condition.ndim else condition, a, b)


def constant_value(op: Op) -> Array:
    type_, text = op.result.type, op.attributes["value"]
    if text.startswith('dense<"0x'):
        bits = np.frombuffer(bytes.fromhex(text[9:-2]), formats.storage_of(type_.element))
        return formats.decoder(type_.element)(bits).reshape((1, *type_.shape))
    values = []
    for literal in re.findall(r"[-+\w.]+", text.removeprefix("dense")):
        if literal in ("true", "false"):
            values.append(np.bool_(literal == "true"))
        elif type_.is_float and literal.startswith("0x"):
            values.append(formats.decoder(type_.element)(formats.scalar(int(literal, 16), f"i{type_.bits}")))
        else:
            values.append(formats.scalar(float(literal) if type_.is_float else int(literal, 0), type_.element))
    return values[0] if len(values) == 1 else np.array(values).reshape((1, *type_.shape))


def _constant(op: Op) -> Operation:
    value = constant_value(op)
    return lambda: value


def _integer_arithmetic(op: Op) -> Operation:
    operation = INTEGER_OPS[op.name]
    if op.result.type.element != "i1" or op.name in ("arith.andi", "arith.ori", "arith.xori"):
        return operation
    return lambda *operands: (operation(*map(_signed, operands)) & np.int8(1)).astype(np.bool_)


def _float_arithmetic(op: Op) -> Operation:
    operation, element = ROUNDED_FLOAT_OPS[op.name], op.result.type.element
    if not formats.is_narrow(element):
        return operation
    if op.name == "math.fma":
        return lambda a, b, c: formats.to_float(a.astype(np.float64) * b.astype(np.float64) + c, element)
    narrow = formats.rounder(element)  # float32 has enough spare bits that rounding twice changes nothing
    return lambda *operands: narrow(operation(*operands))


def _compare_integers(op: Op) -> Operation:
    predicate = op.keywords[0]
    relation = RELATIONS[predicate[-2:]]
    if predicate.startswith("u"):
        return lambda a, b: relation(unsigned(a), unsigned(b))
    if op.operands[0].type.element == "i1":
        return lambda a, b: relation(_signed(a), _signed(b))
    return relation


def _compare_floats(op: Op) -> Operation:
    predicate = op.keywords[0]
    if predicate.startswith("o"):
        return _ORDERED[predicate[1:]]
    opposite = _ORDERED[_OPPOSITE[predicate[1:]]]
    return lambda a, b: ~opposite(a, b)


def _clamp(op: Op) -> Operation:
    if op.attributes.get("propagateNan") == "all":
        return lambda value, low, high: np.minimum(np.maximum(value, low), high)
    return lambda value, low, high: np.fmin(np.fmax(value, low), high)


def _resize_integer(op: Op) -> Operation:
    dtype = formats.dtype_of(op.result.type.element)
    if dtype is np.bool_:
        return lambda value: (value & value.dtype.type(1)).astype(dtype)
    read = unsigned if op.name == "arith.extui" else _signed
    return lambda value: read(value).astype(dtype)


def _integer_to_float(op: Op) -> Operation:
    read, element = unsigned if op.name == "arith.uitofp" else _signed, op.result.type.element
    return lambda value: formats.to_float(read(value), element)


def _float_to_integer(op: Op) -> Operation:
    bits, is_signed = op.result.type.bits, op.name == "arith.fptosi"
    return lambda value: formats.to_integer(value, bits, is_signed)


def _resize_float(op: Op) -> Operation:
    source, target = op.operands[0].type.element, op.result.type.element
    if formats.dtype_of(source) is formats.dtype_of(target) and FLOATS[target].holds(FLOATS[source]):
        return identity
    mode = "rz" if op.attributes.get("rounding") == "rtz" or "toward_zero" in op.keywords else "rn"
    return lambda value: formats.to_float(value, target, mode)


def _bitcast(op: Op) -> Operation:
    source, target = op.operands[0].type, op.result.type
    if source.bits != target.bits or source.bits not in SIGNED:
        raise UnsupportedKernel(f"a bitcast from {source.element} to {target.element} is not supported")
    encode, decode = formats.encoder(source.element), formats.decoder(target.element)
    return lambda value: decode(encode(value))


def _poison(op: Op) -> Operation:
    value = formats.scalar(0, op.result.type.element)
    return lambda: value


BUILDERS = {
    **dict.fromkeys(INTEGER_OPS, _integer_arithmetic),
    **dict.fromkeys(ROUNDED_FLOAT_OPS, _float_arithmetic),
    **dict.fromkeys(EXACT_FLOAT_OPS, lambda op: EXACT_FLOAT_OPS[op.name]),
    **dict.fromkeys(("arith.extsi", "arith.extui", "arith.trunci"), _resize_integer),
    **dict.fromkeys(("arith.sitofp", "arith.uitofp"), _integer_to_float),
    **dict.fromkeys(("arith.fptosi", "arith.fptoui"), _float_to_integer),
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), _resize_float),
    **dict.fromkeys(("arith.bitcast", "tt.bitcast"), _bitcast),
    **dict.fromkeys(("ub.poison", "llvm.mlir.undef"), _poison),
    "arith.constant": _constant,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.select": build_select,
    "tt.clampf": _clamp,
    "tt.extern_elementwise": libdevice.build,
}
