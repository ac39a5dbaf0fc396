"""Finds where a kernel adds up loaded integers. The checks' sums are too small to show that a float one rounds."""

from collections.abc import Iterator, Sequence

from teco.records.kernel import IntegerSum
from teco.worker.interpreter.dataflow import LOADS, Dataflow, reachable
from teco.worker.interpreter.parsing.nodes import Op, Value

_ADDITIONS = ("arith.addi", "arith.subi", "arith.addf", "arith.subf")
_MOST_BITS_FOR_FLOAT64 = 16  # it holds the sum of more such integers than a GPU has room for


def find_integer_sums(flow: Dataflow) -> Iterator[IntegerSum]:
    """Counts and indices do not come from a load, and are too small to be rounded."""

    def sources(value: Value) -> Sequence[Value]:
        return () if _is_loaded(value) else [each for each in flow.inputs(value) if each.type.element != "i1"]

    for op in flow.ops:
        behind = reachable(_terms(op, flow), sources)
        loaded = [each.type for each in behind if _is_loaded(each)]
        bits = [each.bits for each in loaded if not each.is_float]
        if bits and (op.name not in _ADDITIONS or op.result in behind):  # a loop's sum comes back as its own term
            is_scaled, total = len(bits) < len(loaded), op.result.type
            has_room = total.element == "f64" and max(bits) <= _MOST_BITS_FOR_FLOAT64 and not is_scaled
            yield IntegerSum(has_room or not total.is_float, is_scaled, op.line)


def _terms(op: Op, flow: Dataflow) -> Sequence[Value]:
    """What it adds up, if it may be a sum."""
    if op.name == "tt.atomic_rmw":
        return op.operands[1:2] if op.keywords[0].endswith("add") else ()
    if op.name in ("tt.reduce", "tt.scan"):
        is_sum = len(op.results) == 1 and any(inner.name in _ADDITIONS for inner in op.nested_ops())
    else:
        is_sum = op.name == "tt.dot" or (op.name in _ADDITIONS and bool(flow.handed_to[op.result]))
    return op.operands if is_sum else ()


def _is_loaded(value: Value) -> bool:
    return value.producer is not None and value.producer.name in LOADS
