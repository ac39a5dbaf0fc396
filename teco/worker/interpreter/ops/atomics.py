"""Atomic read-modify-write ops. Lanes that share an address are applied one after another, in order."""

from typing import Any

import numpy as np

from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.number_formats import (
    FLOATS,
    Array,
    Operation,
    decoder,
    dtype_of,
    encoder,
    is_narrow,
    rounder,
)
from teco.worker.interpreter.ops.elementwise import INTEGER_OPS

_INTEGER_UPDATES: dict[str, Operation] = {
    **{kind: INTEGER_OPS[f"arith.{kind}i"] for kind in ("add", "and", "or", "xor")},
    "max": np.maximum,
    "min": np.minimum,
    "umax": INTEGER_OPS["arith.maxui"],
    "umin": INTEGER_OPS["arith.minui"],
}
_FLOAT_UPDATES: dict[str, Operation] = {"fadd": np.add, "add": np.add, "max": np.fmax, "min": np.fmin}
_UNBUFFERED: dict[str, Any] = {"add": np.add, "fadd": np.add, "max": np.maximum, "min": np.minimum}


def _on_bits(kind: str, element: str) -> Operation:
    if kind == "exch":
        return lambda old, new: new
    if kind == "cas":
        return lambda old, expected, new: np.where(old == expected, new, old)
    updates = _FLOAT_UPDATES if element in FLOATS else _INTEGER_UPDATES
    if kind not in updates:
        raise UnsupportedKernel(f"the atomic operation {kind} on {element} is not supported")
    if element not in FLOATS:
        return updates[kind]
    decode, encode, narrow, update = decoder(element), encoder(element), rounder(element), updates[kind]
    return lambda old, new: encode(narrow(update(decode(old), decode(new))))


def _turns(index: Array) -> list[Array]:
    """Groups the lanes so that no group has an address twice."""
    if len(index) == 1 or (index[1:] > index[:-1]).all():
        return [slice(None)]
    order = np.argsort(index, kind="stable")
    ordered = index[order]
    turn = np.arange(len(index)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def build(kind: str, element: str, is_result_used: bool) -> Operation:
    """The result takes the memory, flat indices and the operands' bits, and returns the old bits."""
    update = _on_bits(kind, element)

    def in_turns(memory: Array, index: Array, *operands: Array) -> Array:
        old = np.empty(len(index), memory.dtype)
        for lanes in _turns(index):
            places = index[lanes]
            old[lanes] = before = memory.take(places)
            memory[places] = update(before, *(operand[lanes] for operand in operands))
        return old

    def at_once(memory: Array, index: Array, bits: Array) -> Array:
        old = memory.take(index)
        _UNBUFFERED[kind].at(memory.view(dtype_of(element)), index, bits.view(dtype_of(element)))
        return old

    is_native = kind in _UNBUFFERED and not is_narrow(element) and (element not in FLOATS or "add" in kind)
    return at_once if is_native and not is_result_used else in_turns
