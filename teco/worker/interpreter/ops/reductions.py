"""Reductions and scans. A combine region runs on whole slices of the block at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import Array, Operation, is_narrow
from teco.worker.interpreter.ops.shapes import fill_out, fill_out_together, stretch
from teco.worker.interpreter.parsing.nodes import Op

# Takes the region's arguments, then the values that it uses from outside.
Combine = Callable[[Sequence[Array]], Sequence[Array]]

_UFUNCS: dict[str, Any] = {
    "arith.addf": np.add,
    "arith.mulf": np.multiply,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.addi": np.add,
    "arith.muli": np.multiply,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_SHORT_AXIS = 8  # numpy reduces a short axis slowly, and sorting does little else


def _single_ufunc(op: Op) -> Any:
    """The numpy function that does all that the region does, if there is one."""
    block = op.regions[0].blocks[0]
    if len(op.operands) != 1 or len(block.ops) != 2:
        return None
    step, end = block.ops
    element = op.operands[0].type.element
    needs_rounding = is_narrow(element) and step.name in ("arith.addf", "arith.mulf")
    if needs_rounding or element == "i1" or set(step.operands) != set(block.arguments):
        return None
    return _UFUNCS.get(step.name) if end.operands == step.results else None


def _one_or_many(values: Sequence[Array]) -> Any:
    return values[0] if len(values) == 1 else values


def _reduce(op: Op, combine: Combine) -> Operation:
    shape, axis, count = op.operands[0].type.shape, int(op.attributes["axis"]) + 1, len(op.operands)
    if (ufunc := _single_ufunc(op)) and shape[axis - 1] >= _SHORT_AXIS:
        return lambda value: ufunc.reduce(fill_out(value, shape), axis, value.dtype)
    before = (slice(None),) * axis
    even, odd = (*before, slice(0, None, 2)), (*before, slice(1, None, 2))

    def reduce(*operands: Array) -> Any:
        values = fill_out_together(operands[:count], shape)
        while values[0].shape[axis] > 1:  # lengths are powers of two
            left, right = [value[even] for value in values], [value[odd] for value in values]
            values = [stretch(value, left[0].shape) for value in combine([*left, *right, *operands[count:]])]
        return _one_or_many([value[(*before, 0)] for value in values])

    return reduce


def _scan(op: Op, combine: Combine) -> Operation:
    shape, axis, count = op.operands[0].type.shape, int(op.attributes["axis"]) + 1, len(op.operands)
    before = (slice(None),) * axis
    direction = (*before, slice(None, None, -1 if op.attributes.get("reverse") == "true" else 1))
    if ufunc := _single_ufunc(op):
        return lambda value: ufunc.accumulate(fill_out(value, shape)[direction], axis, value.dtype)[direction]

    def scan(*operands: Array) -> Any:
        values = [value[direction].copy() for value in fill_out_together(operands[:count], shape)]
        distance = 1
        while distance < shape[axis - 1]:
            earlier, later = (*before, slice(None, -distance)), (*before, slice(distance, None))
            halves = [value[part].copy() for part in (earlier, later) for value in values]
            for value, combined in zip(values, combine([*halves, *operands[count:]]), strict=True):
                value[later] = combined
            distance *= 2
        return _one_or_many([value[direction] for value in values])

    return scan


def _map(op: Op, combine: Combine) -> Operation:
    if op.attributes.get("pack", "1") != "1":
        raise UnsupportedKernel("map_elementwise is supported only with pack=1")
    shape, count = op.operands[0].type.shape, len(op.operands)
    return lambda *operands: _one_or_many(combine([*fill_out_together(operands[:count], shape), *operands[count:]]))


BUILDERS = {"tt.reduce": _reduce, "tt.scan": _scan, "tt.map_elementwise": _map}
