"""Pointer values. Each remembers the argument that it came from, so that its accesses can be bounds-checked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.memory import Buffer, Pointer
from teco.worker.interpreter.number_formats import Array, Operation
from teco.worker.interpreter.ops.elementwise import build_select
from teco.worker.interpreter.ops.shapes import REARRANGEMENTS
from teco.worker.interpreter.parsing.nodes import Op, Type


@dataclass(frozen=True)
class PointerOrigin:
    name: str
    buffer: Buffer
    offset_bytes: int


@dataclass(slots=True)
class Address:
    """The value of a pointer, or of a block of them."""

    origin: Array  # a position in PointerOrigins.known; an array only where lanes come from different places
    index: Array  # int64, in elements from the start of the buffer


NOWHERE = np.int32(0)


def item_size(type_: Type) -> int:
    return max(type_.bits // 8, 1)


class PointerOrigins:
    """The places that the pointers of one launch come from."""

    def __init__(self, find_buffer: Callable[[int], Buffer | None] | None) -> None:
        self.known = [PointerOrigin("an address in no tensor", Buffer("", 0, 0, np.empty(0, np.uint8)), 0)]
        self._find_buffer = find_buffer

    def add(self, name: str, pointer: Pointer, size: int) -> Address:
        self.known.append(PointerOrigin(name, pointer.buffer, pointer.offset_bytes))
        return Address(np.int32(len(self.known) - 1), _whole_elements(np.int64(pointer.offset_bytes), size))

    def to_integers(self, address: Address, size: int) -> Array:
        return self._starts(address.origin) + address.index * size

    def from_integers(self, integers: Array, size: int) -> Address:
        distinct = np.unique(integers)
        origins, position = np.zeros(len(distinct), np.int32), 0
        while position < len(distinct):
            found = self._containing(int(distinct[position]))
            buffer = self.known[found].buffer
            end = max(int(np.searchsorted(distinct, buffer.address + buffer.nbytes)), position + 1)
            origins[position:end], position = found, end
        mixed = origins.min() != origins.max()
        origin = origins[np.searchsorted(distinct, integers)] if mixed else origins[0]
        offsets = integers - self._starts(origin)
        return Address(origin, _whole_elements(np.where(origin == NOWHERE, offsets // size * size, offsets), size))

    def parts(self, address: Address, mask: Array | None) -> Iterator[tuple[Address, Array]]:
        """Splits a block of pointers into one for each origin, with the mask of its lanes."""
        for origin in np.unique(address.origin):
            lanes = address.origin == origin
            yield Address(origin, address.index), lanes if mask is None else lanes & mask

    def _starts(self, origin: Array) -> Array:
        return np.array([known.buffer.address for known in self.known], np.int64)[origin]

    def _containing(self, address: int) -> int:
        for position, origin in enumerate(self.known):
            if 0 <= address - origin.buffer.address < origin.buffer.nbytes:
                return position
        buffer = self._find_buffer(address) if self._find_buffer else None
        if buffer is None:
            return 0
        self.known.append(PointerOrigin(f"`{buffer.name}`", buffer, 0))
        return len(self.known) - 1


def _whole_elements(offset_bytes: Array, size: int) -> Array:
    if np.count_nonzero(offset_bytes % size):
        raise UnsupportedKernel(f"a pointer to {size}-byte elements is not aligned to their size")
    return offset_bytes // size


def advance(address: Address, offset: Array) -> Address:
    if offset.ndim == 0 and address.index.ndim == 0:
        return Address(address.origin, address.index + np.int64(offset))
    return Address(address.origin, np.add(address.index, offset, dtype=np.int64))


def _one_origin(addresses: Sequence[Address]) -> bool:
    return all(address.origin.ndim == 0 and address.origin == addresses[0].origin for address in addresses)


def _rearrange(op: Op) -> Operation:
    move = REARRANGEMENTS[op.name](op)

    def rearrange(*addresses: Address) -> Any:
        index = move(*[address.index for address in addresses])
        if len(addresses) == 1:
            origin = move(addresses[0].origin)
        else:
            origin = addresses[0].origin if _one_origin(addresses) else move(*[a.origin for a in addresses])
        return tuple(map(Address, origin, index)) if op.name == "tt.split" else Address(origin, index)

    return rearrange


def _select(op: Op) -> Operation:
    select = build_select(op)

    def choose(condition: Array, a: Address, b: Address) -> Address:
        origin = a.origin if _one_origin((a, b)) else select(condition, a.origin, b.origin)
        return Address(origin, select(condition, a.index, b.index))

    return choose


def _cast(op: Op) -> Operation:
    source, target = item_size(op.operands[0].type), item_size(op.result.type)
    if source == target:
        return lambda address: address
    return lambda address: Address(address.origin, _whole_elements(address.index * source, target))


def _poison(op: Op) -> Operation:
    return lambda: Address(NOWHERE, np.int64(0))


# For ops whose result is a pointer.
BUILDERS: dict[str, Callable[[Op], Operation]] = {
    **dict.fromkeys(REARRANGEMENTS, _rearrange),
    **dict.fromkeys(("ub.poison", "llvm.mlir.undef"), _poison),
    "tt.addptr": lambda op: advance,
    "tt.bitcast": _cast,
    "arith.select": _select,
}
