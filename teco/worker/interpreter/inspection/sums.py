"""Finds where a kernel adds up loaded integers. The checks' sums are too small to show that a float one rounds."""

from collections.abc import Iterator, Sequence

from teco.records.kernel import IntegerSum
from teco.worker.interpreter.dataflow import LOADS, Dataflow, reachable
from teco.worker.interpreter.parsing.nodes import Op, Value


def find_integer_sums(flow: Dataflow) -> Iterator[IntegerSum]:
    """Counts and indices do not come from a load, and are too small to be rounded."""

    def sources(value: Value) -> Sequence[Value]:
        return () if _is_loaded(value) else [each for each in flow.inputs(value) if each.type.element != "i1"]

    for op in flow.ops:
        if terms := _terms(op, flow):
            are_floats = {each.type.is_float for each in reachable(terms, sources) if _is_loaded(each)}
            if False in are_floats:
                yield IntegerSum(not op.result.type.is_float, True in are_floats, op.line)


def _terms(op: Op, flow: Dataflow) -> Sequence[Value]:
    """What it adds up, if it is a sum."""
    if op.name == "tt.atomic_rmw":
        return op.operands[1:2] if op.keywords[0].endswith("add") else ()
    if op.name in ("tt.reduce", "tt.scan"):
        is_sum = len(op.results) == 1 and any(inner.name.startswith("arith.add") for inner in op.nested_ops())
    else:  # an integer that a loop adds to is seldom more than an offset
        is_sum = op.name == "tt.dot" or (op.name == "arith.addf" and bool(flow.handed_to[op.result]))
    return op.operands if is_sum else ()


def _is_loaded(value: Value) -> bool:
    return value.producer is not None and value.producer.name in LOADS
