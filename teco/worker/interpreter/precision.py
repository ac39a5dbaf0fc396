"""Finds where a kernel computes in less than float64."""

from collections.abc import Iterator, Sequence

import numpy as np

from teco.records.kernel import LossyStep
from teco.worker.interpreter.dataflow import CONTROL, STORES, Dataflow, reachable
from teco.worker.interpreter.number_formats import FLOATS, TF32, FloatFormat, round_to
from teco.worker.interpreter.ops.dot import input_precision
from teco.worker.interpreter.ops.elementwise import EXACT_FLOAT_OPS, ROUNDED_FLOAT_OPS, constant_value
from teco.worker.interpreter.ops.shapes import REARRANGEMENTS
from teco.worker.interpreter.parsing.nodes import Op, Value

_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
_ARITHMETIC = {*ROUNDED_FLOAT_OPS, "tt.extern_elementwise", "tt.elementwise_inline_asm"}
_ASSEMBLY_FORMATS = {".tf32": TF32, ".f16": FLOATS["f16"], ".bf16": FLOATS["bf16"]}
# The x3 modes make three products of a high and a low part.
_DOT_FORMATS = {"tf32": TF32.name, "tf32x3": f"{TF32.name}x2", "bf16x3": "bfloat16x2"}


def _format(value: Value) -> FloatFormat | None:
    return None if value.type.is_pointer else FLOATS.get(value.type.element)


def _narrows(op: Op) -> bool:
    source, target = _format(op.operands[0]), _format(op.result)
    return source is not None and target is not None and not target.holds(source)


def _passes_through(op: Op) -> bool:
    """Whether each lane of the result is exactly a lane of a float operand."""
    if op.name in _CASTS:
        return not _narrows(op)
    return op.name in REARRANGEMENTS or op.name in ("arith.select", "tt.gather")


def _only_stored(value: Value, flow: Dataflow) -> bool:
    def is_transparent(op: Op) -> bool:
        is_reinterpreted = op.name == "tt.bitcast" and op.operands[0].type.is_float
        return op.name in _CASTS or is_reinterpreted or _passes_through(op)

    def copies(value: Value) -> list[Value]:
        moved = [result for op in flow.users[value] if is_transparent(op) for result in op.results]
        return moved + flow.handed_to[value]

    return all(
        op.name in STORES or op.name in CONTROL or op.name == "tt.print" or is_transparent(op)
        for copy in reachable([value], copies)
        for op in flow.users[copy]
    )


def _fits(value: Value, target: FloatFormat, flow: Dataflow) -> bool:
    """Whether the value was only widened from something that `target` holds exactly."""

    def is_narrow_enough(value: Value) -> bool:
        own = _format(value)
        return own is not None and target.holds(own)

    def sources(value: Value) -> Sequence[Value]:
        op = value.producer
        adds_no_bits = op is None or op.name in CONTROL or op.name in EXACT_FLOAT_OPS or _passes_through(op)
        if is_narrow_enough(value) or not adds_no_bits:
            return ()
        return [source for source in flow.inputs(value) if source.type.is_float]

    def is_exact(value: Value) -> bool:
        op = value.producer
        if is_narrow_enough(value) or op is None:
            return is_narrow_enough(value)
        if op.name == "arith.constant":
            constant = constant_value(op)
            return bool(np.array_equal(round_to(constant, target), constant, equal_nan=True))
        return op.name in ("arith.sitofp", "arith.uitofp") and op.operands[0].type.bits <= target.mantissa_bits + 1

    return all(is_exact(source) for source in reachable([value], sources) if not sources(source))


def _is_half_of_split(cast: Op, flow: Dataflow) -> bool:
    """Whether it is `high = x.to(t)` or `low = (x - high).to(t)`, which together keep twice the bits of one."""
    casts = [op for op in flow.ops if op.name == cast.name and op.result.type.element == cast.result.type.element]
    return any(high and cast in (low, high) for low in casts for high in [_high_part(low)])


def _high_part(low: Op) -> Op | None:
    difference = low.operands[0].producer
    if difference and difference.name == "arith.mulf":  # scaled up, to stay clear of subnormals
        difference = difference.operands[0].producer
    if not (difference and difference.name == "arith.subf"):
        return None
    whole, widened = difference.operands[0], difference.operands[1].producer
    high = widened.operands[0].producer if widened and widened.name in _CASTS else None
    return high if high and high.name in _CASTS and high.operands[0] is whole else None


def _steps(op: Op, flow: Dataflow) -> Iterator[LossyStep]:
    is_float_atomic = op.name in ("tt.atomic_rmw", "tt.descriptor_reduce") and op.keywords[0].endswith("add")
    computed = op.results[0] if op.results else op.operands[-1] if is_float_atomic else None
    result = _format(computed) if computed else None
    if op.name == "tt.elementwise_inline_asm":  # its registers may be typed wider than its instructions
        for suffix, used in _ASSEMBLY_FORMATS.items():
            if suffix in op.keywords[0] and not (result and _is_widening_assembly(op)):
                yield LossyStep("arithmetic", used.name, op.line)
    if result is None or result is FLOATS["f64"]:
        return
    if op.name in _ARITHMETIC or is_float_atomic:
        yield LossyStep("arithmetic", result.name, op.line)
    elif op.name in _CASTS and _narrows(op):
        if not _only_stored(op.result, flow) and not _fits(op.operands[0], result, flow):
            yield LossyStep("cast", f"{result.name}x2" if _is_half_of_split(op, flow) else result.name, op.line)
    elif op.name in ("tt.dot", "tt.dot_scaled"):
        kept = _DOT_FORMATS.get(input_precision(op)) if op.name == "tt.dot" else None
        if kept and not all(_fits(operand, TF32, flow) for operand in op.operands[:2]):
            yield LossyStep("dot_input", kept, op.line)
        yield LossyStep("accumulator", result.name, op.line)


def _is_widening_assembly(op: Op) -> bool:
    return op.keywords[0].strip().startswith("cvt.f32.") and op.keywords[0].count(";") == 1


def find_lossy_steps(flow: Dataflow) -> tuple[LossyStep, ...]:
    with np.errstate(all="ignore"):
        return tuple(dict.fromkeys(step for op in flow.ops for step in _steps(op, flow)))
