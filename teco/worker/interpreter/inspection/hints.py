"""Tests what a kernel promises the compiler: tl.multiple_of, tl.max_contiguous, tl.max_constancy and tl.assume."""

import re
from collections.abc import Iterator

import numpy as np

from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.number_formats import Array, Operation
from teco.worker.interpreter.ops.shapes import fill_out
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.pointers import Address, item_size

ASSUME = "llvm.intr.assume"
_STEPS = {"tt.contiguity": ("tl.max_contiguous", 1), "tt.constancy": ("tl.max_constancy", 0)}


def has_hint(op: Op) -> bool:
    return op.name == ASSUME or any(name in op.attributes for name in ("tt.divisibility", *_STEPS))


def testing_hint(op: Op, operation: Operation) -> Operation:
    def tested(inspection: LaunchInspection, *operands: Array) -> Array:
        result = operation(*operands)
        if op not in inspection.false_hints:
            broken = _broken(op, result) if op.results else iter(() if operands[0].all() else ["tl.assume is false"])
            if problem := next(broken, None):
                inspection.false_hints[op] = problem
        return result

    return tested


def _broken(op: Op, result: Array) -> Iterator[str]:
    shape, is_pointer = op.result.type.shape, isinstance(result, Address)
    if op.result.type.is_float:
        return
    values = fill_out(np.asarray(result.index if is_pointer else result), shape).astype(np.int64)
    axes = range(-len(shape), 0)
    for name, (function, step) in _STEPS.items():
        for axis, length in zip(axes, _numbers(op, name), strict=False):
            inside = np.arange(1, shape[axis]) % length != 0
            if (np.compress(inside, np.diff(values, axis=axis), axis) != step).any():
                yield f"{function} promises runs of {length}, and they are shorter"
    # Within a contiguous run only the first value is promised, and the other axes then promise nothing in practice.
    starts = [np.diff(values, axis=axis, prepend=values.take([0], axis)) != 1 for axis in axes]
    divisors = _numbers(op, "tt.divisibility")
    runs = [(first, divisor) for first, divisor in zip(starts, divisors, strict=False) if not first.all()]
    unit = item_size(op.result.type) if is_pointer else 1
    for first, divisor in runs or [(True, divisor) for divisor in divisors if 1 not in shape]:
        if (wrong := values[(values * unit % divisor != 0) & first]).size:
            got = f"an address is {wrong[0] * unit} bytes into its tensor" if is_pointer else f"the value is {wrong[0]}"
            yield f"tl.multiple_of promises a multiple of {divisor}, and {got}"


def _numbers(op: Op, attribute: str) -> list[int]:
    """One for each axis. MLIR prints equal ones once."""
    numbers = [max(1, int(text)) for text in re.findall(r"\d+", op.attributes.get(attribute, ""))]
    return numbers * max(1, len(op.result.type.shape)) if len(numbers) == 1 else numbers
