"""Finds out-of-bounds accesses and int32 overflows from the addresses of single programs, quickly at any size.

A value is None where it depends on data that is not known. Integers are computed twice: as the hardware
does, and as if sums and products had 64 bits. Where the two differ in an address, a mask, a branch or a loop's
bounds, an integer has wrapped. Hashes wrap on purpose, so remainders and bit tricks end the comparison, and outside an
address it counts only for numbers about as large as a tensor.
"""

import bisect
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from teco.worker.interpreter import dataflow
from teco.worker.interpreter.compiler import pure_operation
from teco.worker.interpreter.dataflow import ACCESSES, CONTROL, Dataflow, address_operands, captures, steering, uses
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.hazards import HazardLog, ProgramId
from teco.worker.interpreter.launch import all_inside
from teco.worker.interpreter.memory import Buffer
from teco.worker.interpreter.number_formats import Array, Operation, decoder, storage_of
from teco.worker.interpreter.ops import memory_access
from teco.worker.interpreter.ops.elementwise import INTEGER_OPS
from teco.worker.interpreter.ops.shapes import REARRANGEMENTS
from teco.worker.interpreter.parsing.nodes import Block, Op, Value
from teco.worker.interpreter.pointers import Address, PointerOrigins, item_size
from teco.worker.interpreter.schedule import hoist

_SHORT_LOOP = 3  # loops up to this long are followed in full
_MAX_WHILE_ITERATIONS = 4
_MAX_OPS = 20_000  # for one program, however deep its loops nest
_LARGEST_SIZE = 8  # times the bytes of the largest tensor; a larger number is a hash
_CAN_WRAP = {"arith.addi", "arith.subi", "arith.muli", "arith.shli"}
_KEEPS_WRAP = {*REARRANGEMENTS, "arith.select", "tt.addptr"}
_SIGNED = {*_CAN_WRAP, "arith.divsi", "arith.minsi", "arith.maxsi"}
_LOGIC = {*_KEEPS_WRAP, "arith.andi", "arith.ori", "arith.xori"}
_ORDERINGS = ("slt", "sle", "sgt", "sge")


@dataclass(slots=True)
class Wrapped:
    """An integer or address that is not what it would be with 64-bit arithmetic."""

    actual: Any
    meant: Any
    peak: float = 0.0  # the largest number on the way here, or infinity after a shift


class _UnknownPath(Exception):
    """Which way the program goes from here is not known."""


def _actual(value: Any) -> Any:
    return value.actual if type(value) is Wrapped else value


def _meant(value: Any) -> Any:
    if type(value) is Wrapped:
        return value.meant
    return value.astype(np.int64) if isinstance(value, np.ndarray | np.integer) and value.dtype != bool else value


def _compared(actual: Any, meant: Any, peak: float = 0.0) -> Any:
    is_address = type(actual) is Address
    if not np.count_nonzero(actual.index != meant.index if is_address else actual != meant):
        return actual
    return Wrapped(actual, meant, peak if is_address else max(peak, float(np.abs(meant).max())))


def _tracking_wraps(op: Op, operation: Operation) -> Operation:
    result = op.results[0].type
    is_integer = len(op.results) == 1 and (result.is_pointer or result.element in ("i32", "i64"))
    wide: Operation | None = None
    if is_integer and op.name in _KEEPS_WRAP:
        wide = operation
    elif is_integer and op.name in _SIGNED:
        wide = INTEGER_OPS[op.name]
    elif is_integer and op.name in ("arith.extsi", "arith.trunci"):
        wide = np.asarray
    elif is_integer and op.name == "arith.extui":  # an unsigned offset may use the sign bit
        wide = lambda meant: np.where(meant < 0, meant & 0xFFFFFFFF, meant)  # noqa: E731
    elif result.element == "i1" and len(op.results) == 1:
        wide = operation if op.name in _LOGIC or (op.name == "arith.cmpi" and op.keywords[0] in _ORDERINGS) else None
    starts_wraps = result.element == "i32" and (op.name in _CAN_WRAP or op.name == "arith.trunci")

    def tracked(*operands: Any) -> Any:
        if not starts_wraps and Wrapped not in map(type, operands):
            return operation(*operands)
        actual = operation(*map(_actual, operands))
        if wide is None:
            return actual
        peak = max((each.peak for each in operands if type(each) is Wrapped), default=0.0)
        return _compared(actual, wide(*map(_meant, operands)), np.inf if op.name == "arith.shli" else peak)

    return tracked


class AddressSlice:
    """The part of a kernel that its addresses, masks and control flow depend on."""

    def __init__(self, flow: Dataflow) -> None:
        roots = [v for op in flow.ops for v in (address_operands(op) if op.name in ACCESSES else steering(op))]
        self.needed = dataflow.reachable(roots, flow.inputs)
        self.operations: dict[Op, tuple[Operation, list[Value]]] = {}
        for op in flow.ops:
            if op.name not in CONTROL and op.name not in memory_access.BUILDERS and self.is_needed(op):
                try:
                    operation = _tracking_wraps(op, pure_operation(op, flow))
                except UnsupportedKernel:
                    continue  # its result is simply not known
                self.operations[op] = operation, [*op.operands, *captures(op)]
        self.functions = {
            name: [self._pruned(hoist(block)) for block in function.body.blocks]
            for name, function in flow.module.functions.items()
        }
        self.entry = self.functions[flow.module.entry.name]

    def is_needed(self, op: Op) -> bool:
        return not self.needed.isdisjoint(op.results)

    def _pruned(self, block: Block) -> Block:
        block.ops = [op for op in block.ops if op.name in CONTROL or op.name in ACCESSES or self.is_needed(op)]
        for op in block.ops:
            if op.name in CONTROL:
                for region in op.regions:
                    self._pruned(region.blocks[0])
        return block


def _has_constant_stride(body: Block, position: int) -> bool:
    """Whether each iteration only adds values from outside the loop to a carried value."""
    inside = {*body.arguments, *(result for op in body.ops for result in op.results)}
    value = body.ops[-1].operands[position]
    while value is not body.arguments[position + 1]:
        op = value.producer
        if value not in inside or op is None or op.name not in ("arith.addi", "arith.subi", "tt.addptr"):
            return False
        varying = [operand for operand in uses(op) if operand in inside]
        if len(varying) != 1 or (op.name != "arith.addi" and varying[0] is not op.operands[0]):
            return False
        value = varying[0]
    return True


def _extrapolated(first: Any, second: Any, iterations: int) -> Any:
    """The value `iterations` strides after `first`, where `second` is one stride after it."""
    if first is None or second is None:
        return None

    def along(start: Any, following: Any) -> Any:
        if type(start) is Address:
            return replace(start, index=along(start.index, following.index))
        return start + (following - start) * np.int64(iterations).astype(start.dtype)

    actual = along(_actual(first), _actual(second))
    if type(actual) is Address and Wrapped not in (type(first), type(second)):
        return actual
    return _compared(actual, along(_meant(first), _meant(second)))


@dataclass(eq=False)
class AddressTracer:
    """Runs a kernel's AddressSlice for one program at a time, and logs out-of-bounds accesses and int32 overflows."""

    code: AddressSlice
    grid: ProgramId
    origins: PointerOrigins
    written: Collection[Buffer]
    log: HazardLog
    most_bytes: int = 0  # of any tensor

    def __post_init__(self) -> None:
        self._program: ProgramId = (0, 0, 0)
        self._values: dict[Value, Any] = {}
        self._budget = 0
        self._made: set[Op] = set()

    def follow(self, program: ProgramId, arguments: Sequence[Any]) -> set[Op]:
        """The accesses that it is known to make."""
        self._program, self._budget, self._made = program, _MAX_OPS, set()
        with contextlib.suppress(_UnknownPath):
            self._function(self.code.entry, arguments)
        return self._made

    def last_busy(self, axis: int, arguments: Sequence[Any]) -> int:
        """Where rows are shared out among a given number of programs, the last ones may get none."""

        def accesses(index: int) -> set[Op]:
            x, y, z = (index * (each == axis) for each in range(3))
            return self.follow((x, y, z), arguments)

        last = self.grid[axis] - 1
        at_the_end = accesses(last)
        if accesses(0) <= at_the_end:
            return last
        return bisect.bisect(range(last), False, key=lambda index: accesses(index) <= at_the_end) - 1

    def _function(self, blocks: list[Block], values: Sequence[Any]) -> Sequence[Any]:
        block = blocks[0]
        while True:
            values, end = self._block(block, values), block.ops[-1]
            if not end.successors:
                return values
            if end.operands and values[0] is None:
                raise _UnknownPath
            taken = end.successors[0 if not end.operands or self._deciding(end, values[0]) else 1]
            values = [self._values.get(value) for value in taken.operands]
            block = next(block for block in blocks if block.label == taken.label)

    def _block(self, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
        self._budget -= len(block.ops) + 1
        if self._budget < 0:
            raise _UnknownPath
        known, operations = self._values, self.code.operations
        known.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            operation, inputs = operations.get(op) or (None, op.operands)
            operands = [known.get(value) for value in inputs]
            if operation is None:
                if op is block.ops[-1] and op.name in CONTROL and not op.regions and op.name != "tt.call":
                    return operands
                results = self._special(op, operands)
            elif any(operand is None for operand in operands):
                results = None
            else:
                results = operation(*operands) if len(op.results) > 1 else (operation(*operands),)
            known.update(zip(op.results, results or [None] * len(op.results), strict=True))
        return ()

    def _special(self, op: Op, operands: list[Any]) -> Sequence[Any] | None:
        if op.name in ACCESSES:
            loaded = self._access(op)
            return None if loaded is None else (loaded,)
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            ids = self._program if op.name == "tt.get_program_id" else self.grid
            return (np.int32(ids[memory_access.AXES.index(op.keywords[0])]),)
        if op.name == "tt.call":
            return self._function(self.code.functions[op.attributes["callee"]], operands)
        blocks = [region.blocks[0] for region in op.regions]
        if op.name == "scf.if" and operands[0] is not None:
            taken = blocks[:1] if self._deciding(op, operands[0]) else blocks[1:]
            return self._block(taken[0], ()) if taken else None
        if op.name == "scf.for" and all(bound is not None for bound in operands[:3]):
            return self._for_loop(blocks[0], [self._deciding(op, bound) for bound in operands[:3]], operands[3:])
        if op.name == "scf.while":
            return self._while_loop(blocks[0], blocks[1], operands)
        return None

    def _deciding(self, op: Op, value: Any) -> Any:
        """What the hardware has for a mask, a condition or a loop's bound."""
        if type(value) is Wrapped and value.peak <= _LARGEST_SIZE * self.most_bytes:
            self.log.wrong_decision(op, self._program)
        return _actual(value)

    def _for_loop(self, body: Block, bounds: Sequence[Any], carried: Sequence[Any]) -> Sequence[Any] | None:
        lower, upper, step = (bound.item() for bound in bounds)
        if step <= 0:
            return None
        indices, make_index = range(lower, upper, step), bounds[0].dtype.type
        if len(indices) > _SHORT_LOOP:
            following = self._block(body, (make_index(lower), *carried))
            carried = [
                _extrapolated(first, second, len(indices) - 1) if _has_constant_stride(body, i) else None
                for i, (first, second) in enumerate(zip(carried, following, strict=True))
            ]
            indices = indices[-1:]
        for index in indices:
            carried = self._block(body, (make_index(index), *carried))
        return carried

    def _while_loop(self, test: Block, body: Block, carried: Sequence[Any]) -> Sequence[Any] | None:
        for _ in range(_MAX_WHILE_ITERATIONS):
            condition, *values = self._block(test, carried)
            if condition is None:
                return None
            if not self._deciding(test.ops[-1], condition):
                return values
            carried = self._block(body, values)
        return None

    def _access(self, op: Op) -> Array | None:
        """Checks the addresses, and gives what a load reads if that is needed and known."""
        operands: list[Any] = [self._values.get(value) for value in address_operands(op)]
        pointer, *rest = operands
        if any(operand is None for operand in operands):
            return None
        if "descriptor" in op.name:
            shape = (op.result if op.results else op.operands[-1]).type.shape
            pointer, given_mask = pointer.lanes([_actual(start) for start in rest], shape)
        else:
            given_mask = rest[0] if rest else np.True_
        if np.any(mask := _actual(given_mask)):
            self._made.add(op)
        address, size = _actual(pointer), item_size(op.operands[0].type)
        if address.origin.ndim:
            return None
        origin, index = self.origins.known[int(address.origin)], address.index
        if type(pointer) is Wrapped and np.count_nonzero(wrong := (index != pointer.meant.index) & mask):
            actual, meant = (np.broadcast_to(i, wrong.shape)[wrong][0] for i in (index, pointer.meant.index))
            self.log.overflow(op, self._program, origin, int(actual), int(meant), size)
            return None
        self._deciding(op, given_mask)  # after the address, whose message says more
        length = origin.buffer.nbytes // size
        if not all_inside(index, length) and not all_inside(index := index * mask, length):
            if np.count_nonzero(outside := ((index < 0) | (index >= length)) & mask):
                self.log.out_of_bounds(op, self._program, origin, int(index.flat[outside.argmax()]), size)
            return None
        data = origin.buffer.data
        if op.name != "tt.load" or data is None or origin.buffer in self.written or not self.code.is_needed(op):
            return None
        element = op.result.type.element
        loaded = decoder(element)(data[: length * size].view(storage_of(element)).take(index))
        if mask.all():
            return loaded
        other = self._values.get(op.operands[2]) if len(op.operands) > 2 else None
        return None if other is None else np.where(mask, loaded, _actual(other))
