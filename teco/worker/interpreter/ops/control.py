"""Loops and branches over compiled blocks. All running programs take the same path."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teco.worker.interpreter.dataflow import ACCESSES, ATOMICS
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import Array
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.pointers import Address

Frame = list[Any]  # the launch, then one slot for each live value
# Takes a block's arguments, and gives the operands of its last op.
Body = Callable[[Frame, Sequence[Any]], Sequence[Any]]

_MAX_IDLE_POLLS = 2000  # iterations without a write, after which a spin-wait that counts its tries is given up
_TRIPS_FOR_A_FORECAST, _FORECAST_SAFETY = 256, 10


def iterations(op: Op, lower: Array, upper: Array, step: Array) -> range:
    """The loop runs while index < upper. Triton itself turns a constant negative step around."""
    start, stop, stride = lower.item(), upper.item(), step.item()
    if stride <= 0 and start < stop:
        raise UnsupportedKernel(f"the loop on line {op.line} has step {stride} and never ends")
    return range(start, stop, max(stride, 1))


def for_loop(op: Op, body: Body) -> Body:
    def run(frame: Frame, operands: Sequence[Any]) -> Sequence[Any]:
        carried, make_index, check_deadline = operands[3:], operands[0].dtype.type, frame[0].check_deadline
        trips, began = iterations(op, *operands[:3]), time.process_time()
        for done, index in enumerate(trips):
            # A length that was read from garbage would use up the whole time limit.
            left = (time.process_time() - began) * (len(trips) / done - 1) if done == _TRIPS_FOR_A_FORECAST else 0.0
            check_deadline(left / _FORECAST_SAFETY)
            carried = body(frame, (make_index(index), *carried))
        return carried

    return run


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Address):
        return _is_same(a.index, b.index) and _is_same(a.origin, b.origin)
    return a is b or (isinstance(a, np.ndarray | np.generic) and a.shape == b.shape and a.tobytes() == b.tobytes())


def while_loop(op: Op, test: Body, body: Body) -> Body:
    polls = any(inner.name in ATOMICS or inner.attributes.get("isVolatile") == "true" for inner in op.nested_ops())
    reason = "waits for a program that has not run yet" if polls else "never ends"

    def run(frame: Frame, carried: Sequence[Any]) -> Sequence[Any]:
        launch, idle = frame[0], 0
        while True:
            launch.check_deadline()
            changes = launch.changes
            condition, *values = test(frame, carried)
            if not condition.item():
                return values
            previous, carried = carried, body(frame, values)
            idle = idle + 1 if launch.changes == changes else 0
            if idle and (all(map(_is_same, previous, carried)) or (polls and idle > _MAX_IDLE_POLLS)):
                raise UnsupportedKernel(f"the loop on line {op.line} {reason}")

    return run


def branch(op: Op, then: Body, otherwise: Body | None = None) -> Body:
    is_pure = not any(inner.name in ACCESSES for inner in op.nested_ops())

    def run(frame: Frame, operands: Sequence[Any]) -> Sequence[Any]:
        condition = operands[0]
        if condition.size == 1:
            taken = then if condition else otherwise
            return taken(frame, ()) if taken else ()
        if not (is_pure and otherwise):
            raise UnsupportedKernel(f"the branch on line {op.line} has effects inside a combine function")
        # Only a combine region gets here: it runs on many lanes at once, so both sides are needed.
        return [np.where(condition, a, b) for a, b in zip(then(frame, ()), otherwise(frame, ()), strict=True)]

    return run


BUILDERS: dict[str, Callable[..., Body]] = {"scf.for": for_loop, "scf.while": while_loop, "scf.if": branch}
