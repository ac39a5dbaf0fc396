"""Matrix products, through BLAS."""

import numpy as np

from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.number_formats import Array, Operation, rounder
from teco.worker.interpreter.ops.shapes import fill_out
from teco.worker.interpreter.parsing.nodes import Op

_MMA_DEPTH = 16  # products that a tensor core sums before it rounds to a 16-bit accumulator


def input_precision(op: Op) -> str:
    """ "tf32", "ieee", "tf32x3", ...; only float32 operands are affected by it."""
    return op.attributes.get("inputPrecision", "ieee") if op.operands[0].type.element == "f32" else "ieee"


def _cut_to_tf32(value: Array) -> Array:
    """Tensor cores ignore the low 13 bits, and Triton does not round first."""
    return (value.view(np.int32) & np.int32(-0x2000)).view(np.float32)


def _product_in_three_bfloats(a: Array, b: Array) -> Array:
    narrow = rounder("bf16")
    a_high, b_high = narrow(a), narrow(b)
    correction = narrow(a - a_high) @ b_high + a_high @ narrow(b - b_high)
    return a_high @ b_high + np.where(np.isnan(correction), np.float32(0), correction)


def _multiply_add(op: Op) -> Operation:
    accumulator, depth = op.result.type, op.operands[0].type.shape[-1]
    if not accumulator.is_float:
        exact = np.float32 if depth <= 1024 else np.float64  # holds any sum of that many int8 products
        return lambda a, b, c: (a.astype(exact) @ b.astype(exact)).astype(np.int32) + c
    if accumulator.bits < 32:
        narrow = rounder(accumulator.element)

        def in_steps(a: Array, b: Array, c: Array) -> Array:
            for k in range(0, depth, _MMA_DEPTH):
                c = narrow(a[..., k : k + _MMA_DEPTH] @ b[..., k : k + _MMA_DEPTH, :] + c)
            return c

        return in_steps
    if input_precision(op) == "tf32":
        return lambda a, b, c: _cut_to_tf32(a) @ _cut_to_tf32(b) + c
    if input_precision(op) == "bf16x3":
        return lambda a, b, c: _product_in_three_bfloats(a, b) + c
    return lambda a, b, c: a @ b + c


def watching(operation: Operation) -> Operation:
    def watched(inspection: LaunchInspection, a: Array, b: Array, c: Array) -> Array:
        inspection.has_infinite_dot |= bool(np.isinf(a).any() or np.isinf(b).any())
        return operation(a, b, c)

    return watched


def build(op: Op) -> Operation:
    multiply_add = _multiply_add(op)
    left, right = op.operands[0].type.shape, op.operands[1].type.shape
    return lambda a, b, c: multiply_add(fill_out(a, left), fill_out(b, right), c)
