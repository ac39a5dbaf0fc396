"""Loads, stores, atomics and the other ops that need the LaunchState, which each takes as its first argument."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teco.records.text import one_line
from teco.worker.interpreter.dataflow import Dataflow
from teco.worker.interpreter.errors import KernelAssertion
from teco.worker.interpreter.launch import LaunchState
from teco.worker.interpreter.number_formats import Array, Operation, decoder, encoder, scalar, storage_of
from teco.worker.interpreter.ops import atomics
from teco.worker.interpreter.ops.descriptors import Descriptor, require_aligned
from teco.worker.interpreter.ops.shapes import fill_out
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.pointers import Address, item_size

AXES = "xyz"


def _load(op: Op, flow: Dataflow) -> Operation:
    element = op.result.type.element
    decode, storage = decoder(element), storage_of(element)
    is_volatile = op.attributes.get("isVolatile") == "true"

    def load(launch: LaunchState, address: Address, mask: Array = None, other: Array = None) -> Array:
        if is_volatile:
            launch.stamps.has_observed = launch.stamps.has_acquired = True
        bits, was_read = launch.load(op, address, mask, storage)
        if was_read is None:
            return decode(bits)
        if other is None:
            other = launch.fill(element)
        elif was_read is not mask:
            other = np.where(mask, launch.fill(element), other)  # out-of-bounds lanes
        return np.where(was_read, decode(bits), other)

    return load


def _store(op: Op, flow: Dataflow) -> Operation:
    encode = encoder(op.operands[-1 if "descriptor" in op.name else 1].type.element)
    may_signal = flow.has_volatile_loads

    def store(launch: LaunchState, address: Address, value: Array, mask: Array | None = None) -> None:
        launch.store(op, address, mask, encode(value))
        if may_signal:
            launch.stamps.release()

    return store


def _atomic(op: Op, flow: Dataflow) -> Operation:
    is_cas = op.name == "tt.atomic_cas"
    type_ = (op.result if op.results else op.operands[-1]).type
    is_used = any(flow.users[result] for result in op.results)
    operation = atomics.build("cas" if is_cas else op.keywords[0], type_.element, is_used)
    encode, decode = encoder(type_.element), decoder(type_.element)
    acquires = is_used and (flow.has_fences or not {"acquire", "acq_rel"}.isdisjoint(op.keywords))
    releases = flow.has_fences or not {"release", "acq_rel"}.isdisjoint(op.keywords)
    count = 2 if is_cas else 1

    def atomic(launch: LaunchState, address: Address, *operands: Array) -> Array:
        stamps = launch.stamps
        stamps.has_observed |= is_used
        stamps.has_acquired |= acquires
        bits = [fill_out(encode(value), type_.shape) for value in operands[:count]]
        old = launch.update(op, address, operands[count] if len(operands) > count else None, operation, bits)
        if releases:
            stamps.release()
        return decode(old if old.size > 1 else old.flat[0])

    return atomic


def _descriptor_load(op: Op, flow: Dataflow) -> Operation:
    load, type_ = _load(op, flow), op.result.type
    zero = scalar(0, type_.element)
    nan = scalar(np.nan, type_.element) if type_.is_float else zero

    def load_block(launch: LaunchState, descriptor: Descriptor, *corner: Array) -> Array:
        require_aligned(op, "last offset", corner[-1] * item_size(type_))
        return load(launch, *descriptor.lanes(corner, type_.shape), nan if descriptor.pads_with_nan else zero)

    return load_block


def _descriptor_write(op: Op, flow: Dataflow) -> Operation:
    write = (_atomic if op.name == "tt.descriptor_reduce" else _store)(op, flow)
    shape = op.operands[-1].type.shape

    def write_block(launch: LaunchState, descriptor: Descriptor, *operands: Array) -> None:
        require_aligned(op, "last offset", operands[-2] * item_size(op.operands[-1].type))
        address, mask = descriptor.lanes(operands[:-1], shape)
        write(launch, address, operands[-1], mask)

    return write_block


def _program_id(op: Op, flow: Dataflow) -> Operation:
    axis = AXES.index(op.keywords[0])
    return lambda launch: launch.program_ids[axis]


def _program_count(op: Op, flow: Dataflow) -> Operation:
    axis = AXES.index(op.keywords[0])
    return lambda launch: np.int32(launch.grid[axis])


def _pointer_to_integer(op: Op, flow: Dataflow) -> Operation:
    size = item_size(op.operands[0].type)
    return lambda launch, address: launch.origins.to_integers(address, size)


def _integer_to_pointer(op: Op, flow: Dataflow) -> Operation:
    size = item_size(op.result.type)
    return lambda launch, integers: launch.origins.from_integers(integers, size)


def _assert(op: Op, flow: Dataflow) -> Operation:
    def check(launch: LaunchState, condition: Array) -> None:
        if not condition.all():
            raise KernelAssertion(
                f"{flow.module.entry.name}, line {op.line}: a device assertion failed in program "
                f"{launch.program_at(condition == 0)}: {one_line(op.keywords[0])}"
            )

    return check


BUILDERS: dict[str, Callable[[Op, Dataflow], Callable[..., Any]]] = {
    **dict.fromkeys(("tt.atomic_rmw", "tt.atomic_cas"), _atomic),
    **dict.fromkeys(("tt.descriptor_load", "tt.descriptor_gather"), _descriptor_load),
    **dict.fromkeys(("tt.descriptor_store", "tt.descriptor_scatter", "tt.descriptor_reduce"), _descriptor_write),
    "tt.load": _load,
    "tt.store": _store,
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _program_count,
    "tt.ptr_to_int": _pointer_to_integer,
    "tt.int_to_ptr": _integer_to_pointer,
    "tt.assert": _assert,
}
