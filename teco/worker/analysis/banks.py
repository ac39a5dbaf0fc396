"""Counts a shared-memory instruction's wavefronts (bank conflicts), from the addresses of the first warp's lanes."""

import contextlib
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from teco.worker.analysis.ptx import Instruction
from teco.worker.interpreter.ops.elementwise import RELATIONS

Lanes = NDArray[np.int64]

_BANKS, _BANK_BYTES = 32, 4
WAVEFRONT_BYTES = _BANKS * _BANK_BYTES
_LANES = np.arange(32, dtype=np.int64)
_UNIFORM = np.zeros(32, dtype=np.int64)
_MAX_DEPTH = 100
_ADDRESS = re.compile(r"\[\s*(%\w+)")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "mov": operator.pos,
    "cvt": operator.pos,
    "neg": operator.neg,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "mad": lambda a, b, c: a * b + c,
    "selp": lambda a, b, chosen: np.where(chosen & 1, a, b),
    "bfe.u32": lambda a, start, length: (a >> start) & ((1 << length) - 1),
    "bfe.s32": lambda a, start, length: (a << (64 - start - length)) >> (64 - length),
    **{f"setp.{name}": relation for name, relation in RELATIONS.items()},
}


class BankConflictCounter:
    """Counts a kernel's bank conflicts. Values that do not derive from the thread index are taken to be uniform."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self._definitions: dict[str, Instruction] = {}
        for instruction in instructions:
            self._definitions.setdefault(instruction.operands.partition(",")[0], instruction)
        self._values: dict[str, Lanes] = {"%tid.x": _LANES, "%laneid": _LANES}
        self._passes: dict[tuple[bytes, int], tuple[int, int]] = {}

    def wavefronts(self, instruction: Instruction) -> tuple[int, int]:
        """The wavefronts that it needs, and those that it would need without conflicts."""
        register = _ADDRESS.search(instruction.operands)
        addresses = self._value(register[1]) if register else _UNIFORM
        width = instruction.width
        if "matrix" in instruction.name:  # eight lanes give the 16-byte rows of each matrix
            matrices = re.search(r"\.x(\d)", instruction.opcode)
            addresses, width = addresses[: 8 * int(matrices[1] if matrices else 1)], 16
        elif instruction.predicate:
            active = self._value(instruction.predicate.lstrip("!")) & 1
            if active.any() and not instruction.predicate.startswith("!"):
                addresses = np.where(active, addresses, addresses[active.argmax()])
        key = ((addresses - addresses[0]).tobytes(), width)
        if key not in self._passes:
            self._passes[key] = _passes(addresses.tolist(), width)
        return self._passes[key]

    def _value(self, operand: str, depth: int = 0) -> Lanes:
        if operand in self._values:
            return self._values[operand]
        if re.fullmatch(r"-?\d{1,18}|0x[0-9a-fA-F]{1,8}", operand):
            return _UNIFORM + int(operand, 16 if "x" in operand else 10)
        self._values[operand] = _UNIFORM  # also ends the cycle through a loop-carried register
        if (definition := self._definitions.get(operand)) and depth < _MAX_DEPTH:
            variant = ".".join(definition.opcode.split(".")[:2])
            operation = _OPERATIONS.get(variant) or _OPERATIONS.get(definition.name)
            if operation and "{" not in definition.operands:
                sources = [self._value(text.strip(), depth + 1) for text in definition.operands.split(",")[1:]]
                with contextlib.suppress(TypeError):  # a form with further operands, which no address uses
                    self._values[operand] = np.asarray(operation(*sources), dtype=np.int64)
        return self._values[operand]


def _passes(addresses: list[int], width: int) -> tuple[int, int]:
    """Wide accesses are served in groups of lanes, which double when pairs of lanes share their address."""
    group = min(32, WAVEFRONT_BYTES // width)
    if any(all(address == addresses[lane ^ bit] for lane, address in enumerate(addresses)) for bit in (1, 2)):
        group *= 2
    needed = least = 0
    for first in range(0, len(addresses), group):
        words = {
            address // _BANK_BYTES + word
            for address in addresses[first : first + group]
            for word in range(max(1, width // _BANK_BYTES))
        }
        needed += max(Counter(word % _BANKS for word in words).values())
        least += -(-len(words) // _BANKS)
    return needed, least
