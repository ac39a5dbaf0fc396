"""Inline PTX of one instruction."""

import re

import numpy as np

from teco.records.text import one_line
from teco.worker.interpreter import number_formats as formats
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import FLOATS, TF32, TO_INTEGER, Array, Operation, identity, unsigned
from teco.worker.interpreter.ops.elementwise import INTEGER_OPS
from teco.worker.interpreter.ops.libdevice import BASIC_ARITHMETIC, BIT_FUNCTIONS, REAL_FUNCTIONS, permute_bytes
from teco.worker.interpreter.parsing.nodes import Op, bit_width

_TYPE = re.compile(r"(?:[sub](?:8|16|32|64)|f32|f64|tf32|b?f16(?:x2)?)")
_FENCES = ("fence", "membar")
_WITHOUT_VALUE = (*_FENCES, "griddepcontrol", "bar", "barrier", "nanosleep", "prefetch")
_FLOAT_MODIFIERS = {"approx", "full", "ftz", "sat", *TO_INTEGER}
_FLOAT_INSTRUCTIONS: dict[str, Operation] = {
    **BASIC_ARITHMETIC,
    **{name: REAL_FUNCTIONS[name] for name in ("sin", "cos", "tanh")},
    "ex2": np.exp2,
    "lg2": np.log2,
    "abs": np.abs,
    "neg": np.negative,
    "max": np.fmax,
    "min": np.fmin,
}


def _lookup_three(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = a ^ a
    for row in range(8):
        if int(table) >> row & 1:
            result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
    return result


def _extract_field(value: Array, start: Array, length: Array, is_signed: bool) -> Array:
    wide = (value if is_signed else unsigned(value)).astype(np.int64)
    spare = 64 - (length.astype(np.int64) & 0xFF)
    field = (wide >> (start.astype(np.int64) & 0xFF)) << spare
    return INTEGER_OPS["arith.shrsi" if is_signed else "arith.shrui"](field, spare)


def _integer_instruction(name: str, is_signed: bool) -> Operation | None:
    sign = "s" if is_signed else "u"
    instructions: dict[str, Operation] = {
        **{base: INTEGER_OPS[f"arith.{base}i"] for base in ("add", "sub", "and", "or", "xor", "shl")},
        **{base: INTEGER_OPS[f"arith.{base}{sign}i"] for base in ("shr", "div", "rem", "max", "min")},
        **{base: BIT_FUNCTIONS[base] for base in ("abs", "popc", "clz", "brev")},
        "neg": np.negative,
        "not": np.invert,
        "mul.lo": np.multiply,
        "mad.lo": lambda a, b, c: a * b + c,
        "mul.hi": BIT_FUNCTIONS["mulhi" if is_signed else "umulhi"],
        "lop3": _lookup_three,
        "prmt": lambda a, b, selectors: permute_bytes(a, b, selectors, extend_signs=True),
        "bfe": lambda value, start, length: _extract_field(value, start, length, is_signed),
    }
    return instructions.get(name)


def _element(ptx_type: str) -> str:
    ptx_type = ptx_type.removesuffix("x2").replace("tf32", "f32")
    return ptx_type if ptx_type in FLOATS else f"i{ptx_type[1:]}"


def _conversion(modifiers: list[str], target: str, source: str) -> Operation | None:
    mode = modifiers[0] if modifiers else "rn"
    result, from_float = _element(target), _element(source) in FLOATS
    if len(modifiers) > 1 or target.endswith("x2"):
        return None
    if target == "tf32" and mode == "rna":  # ties go away from zero
        return lambda x: np.where(x != x, x, ((x.view(np.int32) + np.int32(0x1000)) & np.int32(-0x2000)).view("f4"))
    if target == "tf32" and mode in TO_INTEGER:
        return lambda x: formats.round_to(x, TF32, mode)
    if from_float and mode[:-1] in TO_INTEGER and (result in FLOATS or bit_width(result) > 8):
        whole = TO_INTEGER[mode[:-1]]
        if result in FLOATS:
            return whole
        return lambda x: formats.to_integer(whole(x), bit_width(result), target.startswith("s"))
    if result in FLOATS and mode in TO_INTEGER:
        read = unsigned if source.startswith("u") else identity
        return lambda x: formats.to_float(read(x), result, mode)
    return None


def _instruction(name: str, modifiers: list[str], types: list[str]) -> Operation | None:
    if name == "cvt" and len(types) == 2:
        return _conversion(modifiers, *types)
    if name == "mov":
        return identity
    element = _element(types[0])
    if element not in FLOATS:
        return _integer_instruction(".".join([name, *modifiers]), types[0].startswith("s"))
    if name not in _FLOAT_INSTRUCTIONS or not _FLOAT_MODIFIERS.issuperset(modifiers):
        return None
    function, mode = _FLOAT_INSTRUCTIONS[name], next((m for m in modifiers if m in TO_INTEGER), "rn")
    smallest = 2.0 ** FLOATS[element].min_exponent
    flush = (lambda x: np.where(np.abs(x) < smallest, x * 0, x)) if "ftz" in modifiers else identity
    saturate = REAL_FUNCTIONS["saturate"] if "sat" in modifiers else identity
    return lambda *values: formats.to_float(
        saturate(flush(function(*(flush(value.astype(np.float64)) for value in values)))), element, mode
    )


def _reinterpret(source: str, target: str) -> Operation:
    encode, decode, storage = formats.encoder(source), formats.decoder(target), formats.storage_of(target)
    return identity if source == target else lambda value: decode(encode(value).astype(storage))


def _operand(text: str, element: str, op: Op) -> Operation:
    """Reads a register or an immediate from the op's operands."""
    if text.startswith("$"):
        index = int(text[1:]) - 1
        convert = _reinterpret(op.operands[index].type.element, element)
        return lambda operands: convert(operands[index])
    if text[:2].lower() in ("0f", "0d"):
        value = formats.decoder(element)(formats.scalar(int(text[2:], 16), f"i{bit_width(element)}"))
    else:
        value = formats.scalar(float(text) if element in FLOATS else int(text.rstrip("U"), 0), element)
    return lambda operands: value


def _statements(op: Op) -> list[str]:
    code = re.sub(r"//.*", "", op.keywords[0]).strip().strip("{}")
    return [statement.strip() for statement in code.split(";") if statement.strip()]


def is_fence(op: Op) -> bool:
    return op.name == "tt.elementwise_inline_asm" and any(line.startswith(_FENCES) for line in _statements(op))


def build(op: Op) -> Operation:
    unsupported = UnsupportedKernel(f"the inline assembly `{one_line(op.keywords[0], 80)}` is not supported")
    statements = [line for line in _statements(op) if re.split(r"[.\s]", line)[0] not in _WITHOUT_VALUE]
    if len(op.results) != 1 or len(statements) > 1 or any(value.type.is_pointer for value in op.operands):
        raise unsupported
    result = op.result.type.element
    if not statements:
        return lambda *operands: formats.scalar(0, result)
    opcode, *registers = re.split(r"[\s,]+", statements[0])
    name, *suffixes = opcode.split(".")
    types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
    modifiers = [suffix for suffix in suffixes if suffix not in types]
    function = _instruction(name, modifiers, types) if types and registers[:1] == ["$0"] else None
    if function is None or int(op.attributes["packed_element"]) != (2 if types[0].endswith("x2") else 1):
        raise unsupported
    if types[0].endswith("x2") and any(value.type.bits != 16 for value in (*op.operands, op.result)):
        raise unsupported
    try:
        readers = [_operand(text, _element(types[-1]), op) for text in registers[1:]]
        function(*(read([formats.scalar(0, value.type.element) for value in op.operands]) for read in readers))
    except (ValueError, IndexError, TypeError):  # a special register, or the wrong number of operands
        raise unsupported from None
    dtype, write = formats.dtype_of(_element(types[0])), _reinterpret(_element(types[0]), result)
    return lambda *operands: write(function(*(read(operands) for read in readers)).astype(dtype))
