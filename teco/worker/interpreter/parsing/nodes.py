"""The tree that the parser builds. Values are linked to their definitions and compare by identity."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from teco.records.kernel import Location

_FLOAT_BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16}


def bit_width(element: str) -> int:
    """The width of a scalar type such as "i1", "bf16" or "f8E5M2"; 0 for anything else."""
    if element in _FLOAT_BITS:
        return _FLOAT_BITS[element]
    if element.startswith("f8"):
        return 8
    digits = element.lstrip("usi")
    return int(digits) if digits.isdigit() else 0


@dataclass(frozen=True, slots=True)
class Type:
    """A scalar, a tensor, or a block in a `container`: "memdesc", "tensordesc" or "blockptr"."""

    element: str  # "f32", "i1", ...; for pointers, what they point to; for opaque types, their whole text
    shape: tuple[int, ...] = ()
    is_pointer: bool = False
    encoding: str = ""  # TTGIR's layout as written: "#blocked1" (see IrModule.aliases) or "#ttg.slice<{...}>"
    container: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The width of `element`."""
        return bit_width(self.element)

    @property
    def is_float(self) -> bool:
        return not self.is_pointer and self.element.startswith(("f", "bf"))


@dataclass(eq=False, slots=True)
class Value:
    name: str  # without "%"; sibling regions may reuse a name
    type: Type
    producer: Op | None = field(default=None, repr=False)  # None for the argument of a block or function
    attributes: dict[str, str] = field(default_factory=dict)  # of function arguments: tt.divisibility, ...
    is_parameter: bool = False  # of a function


@dataclass(eq=False, slots=True)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Region:
    blocks: list[Block] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op inside, at any depth, in the order of the text."""
        for block in self.blocks:
            for op in block.ops:
                yield op
                for region in op.regions:
                    yield from region.walk()


@dataclass(frozen=True, slots=True)
class Successor:
    label: str
    operands: tuple[Value, ...]


@dataclass(eq=False, slots=True)
class Op:
    """One operation of the IR, whether or not the interpreter supports it.

    `scf.for` has operands (lower, upper, step, *initial) and block arguments (index, *carried).
    Attributes hold the text of `key = value` pairs without type or quotes; "value" is a constant's literal
    and "callee" a call's target. `keywords` are the bare words and strings: a predicate, an axis, a message.
    """

    name: str
    results: tuple[Value, ...] = ()
    operands: tuple[Value, ...] = ()
    attributes: dict[str, str] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    regions: list[Region] = field(default_factory=list, repr=False)
    successors: tuple[Successor, ...] = ()
    location: Location | None = None  # the innermost frame outside Triton's own library
    column: int = 0
    in_library: bool = False  # it was inlined from that library

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def line(self) -> int:
        return self.location.line if self.location else 0

    def nested_ops(self) -> list[Op]:
        """The ops in its regions, at any depth."""
        return [inner for region in self.regions for inner in region.walk()]


@dataclass(eq=False, slots=True)
class IrFunction:
    name: str
    is_public: bool
    body: Region
    location: Location | None = None

    @property
    def arguments(self) -> list[Value]:
        return self.body.blocks[0].arguments


@dataclass(eq=False, slots=True)
class IrModule:
    functions: dict[str, IrFunction]
    attributes: dict[str, str]  # "ttg.num-warps": "4", ...
    aliases: dict[str, str]  # "#blocked": "#ttg.blocked<{sizePerThread = [1], ...}>"

    @property
    def entry(self) -> IrFunction:
        """The kernel itself."""
        return next(function for function in self.functions.values() if function.is_public)
