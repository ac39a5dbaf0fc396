"""Where a kernel rounds computed floats to integers. On the edge, another order of arithmetic rounds the other way."""

import re
from collections.abc import Sequence

import numpy as np

from teco.worker.interpreter.dataflow import ACCESSES, Dataflow, address_operands, reachable
from teco.worker.interpreter.inspection.guards import loads_behind
from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.number_formats import Array, Operation
from teco.worker.interpreter.ops.elementwise import ROUNDED_FLOAT_OPS
from teco.worker.interpreter.parsing.nodes import Op, Value

_ROUNDING_OPS = ("arith.fptosi", "arith.fptoui", "math.floor", "math.ceil", "math.trunc")
_ROUNDING_CALL = re.compile(r"__nv_((ll)?(rint|round)|nearbyint|floor|ceil|trunc)f?$|__nv_\w+2u?(int|ll)_|cvt\.r\wi\.")
NUDGE_ULPS = 32  # as in the tolerance of a float32 result


def find_roundings(flow: Dataflow) -> list[Op]:
    """Those of inexact arithmetic on loaded floats. One that an address depends on makes an index, which is exact."""

    def sources(value: Value) -> Sequence[Value]:
        op = value.producer
        return () if op and (op.name in ACCESSES or _rounds(op)) else flow.inputs(value)

    def is_inexact(op: Op) -> bool:
        producers = [each.producer for each in reachable(op.operands[:1], sources) if each.producer]
        is_computed = any(each.name in (*ROUNDED_FLOAT_OPS, "tt.dot", "tt.reduce") for each in producers)
        is_data = any(load.result.type.is_float for load in loads_behind(op.operands[0], flow))
        return is_computed and is_data and not any(map(_rounds, producers))

    found = [op for op in flow.outer_ops() if _rounds(op) and is_inexact(op)]
    pointers = (address_operands(op)[0] for op in flow.ops if op.name in ACCESSES)
    indices = reachable(pointers, flow.inputs) if found else set()
    return [op for op in found if op.result not in indices]


def nudging(operation: Operation) -> Operation:
    def nudged(inspection: LaunchInspection, value: Array) -> Array:
        if inspection.nudge:
            step = np.maximum(np.abs(value), 1) * (inspection.nudge * NUDGE_ULPS * np.finfo(value.dtype).eps)
            value = np.where(np.isfinite(value), value + step, value).astype(value.dtype)
        return operation(value)

    return nudged


def _rounds(op: Op) -> bool:
    text = op.attributes.get("symbol", "") if op.name == "tt.extern_elementwise" else " ".join(op.keywords[:1])
    is_unary = len(op.operands) == len(op.results) == 1
    return is_unary and (op.name in _ROUNDING_OPS or bool(_ROUNDING_CALL.search(text)))
