"""The static shape of a kernel's TTIR: its nest of loops and branches, and the values that steer it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from teco.worker.analysis.layouts import KINDS
from teco.worker.interpreter.parsing.nodes import Block, IrModule, Op, Region, Value

LOOPS = ("scf.for", "scf.while")
_BRANCHES = ("scf.if", "cf.cond_br", "scf.condition")


@dataclass(frozen=True)
class Scope:
    """A block, whose ops all run equally often."""

    loops: tuple[Op, ...]  # around it, outermost first
    lines: frozenset[int]
    flops: dict[Op, int]  # of one run


class Structure:
    def __init__(self, module: IrModule) -> None:
        self.module = module
        self.scopes: dict[Block, Scope] = {}  # outer blocks come first
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        self._add(module.entry.body, ())
        ops = [op for block in self.scopes for op in block.ops]
        self.loops = [op for op in ops if op.name in LOOPS]
        self.accesses = {op: block for block in self.scopes for op in block.ops if op.name in KINDS}
        self.depth = max(len(scope.loops) for scope in self.scopes.values())
        steering = [op.operands[0] for op in ops if op.name in _BRANCHES]
        self.control = self._slice(steering + [value for op in self.loops for value in _bounds(op)])
        self.addressing = self.control | self._slice(v for op in self.accesses for v in address_operands(op))
        self.rank = max((len(value.type.shape) for value in self.addressing), default=0)

    def _add(self, region: Region, loops: tuple[Op, ...]) -> None:
        for block in region.blocks:
            lines = frozenset(op.line for op in block.ops if op.name != "arith.constant")
            flops = {op: count for op in block.ops if (count := _flops(op))}
            self.scopes[block] = Scope(loops, lines, flops)
            for op in block.ops:
                self._link(op, region)
                if op.name == "tt.call":
                    self._add(self.module.functions[op.attributes["callee"]].body, loops)
                elif op.name.startswith("scf."):
                    for inner in op.regions:
                        self._add(inner, (*loops, op) if op.name in LOOPS else loops)

    def _link(self, op: Op, region: Region) -> None:
        """Records what each value is computed from, through regions and branches too."""
        flows: list[tuple[Iterable[Value], Iterable[Value]]] = []
        blocks = [inner.blocks[0] for inner in op.regions if inner.blocks[0].ops]
        if op.name == "scf.for":
            carried = blocks[0].arguments[1:]
            flows = [(carried, op.operands[3:]), (carried, yielded(blocks[0])), (op.results, carried)]
        elif op.name == "scf.while":
            before, after = blocks
            forwarded = before.ops[-1].operands[1:]
            flows = [(before.arguments, op.operands), (before.arguments, yielded(after))]
            flows += [(after.arguments, forwarded), (op.results, forwarded)]
        elif op.name == "scf.if":
            flows = [(op.results, yielded(block)) for block in blocks]
        elif op.name == "tt.call":
            flows = [(self.module.functions[op.attributes["callee"]].arguments, op.operands)]
        elif op.successors:
            arguments = {block.label: block.arguments for block in region.blocks}
            flows = [(arguments[successor.label], successor.operands) for successor in op.successors]
        elif op.name == "tt.load" or op.name not in KINDS:
            for result in op.results:
                # Tiles of floats steer nothing.
                if not result.type.is_float or result.type.size == 1 or result.type.container:
                    self._sources[result] += op.operands
        for targets, sources in flows:
            for target, source in zip(targets, sources, strict=False):
                self._sources[target].append(source)

    def _slice(self, roots: Iterable[Value]) -> frozenset[Value]:
        found: set[Value] = set()
        pending = list(roots)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self._sources.get(value, ())
        return frozenset(found)


def yielded(block: Block) -> tuple[Value, ...]:
    return block.ops[-1].operands if block.ops and block.ops[-1].name == "scf.yield" else ()


def loop_body(loop: Op) -> Block:
    return loop.regions[-1].blocks[0]


def has_constant_trips(loop: Op) -> bool:
    producers = [value.producer for value in _bounds(loop)]
    return bool(producers) and all(op and op.name == "arith.constant" for op in producers)


def mask_of(access: Op) -> Value | None:
    position = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(access.name, len(access.operands))
    return access.operands[position] if position < len(access.operands) else None


def address_operands(access: Op) -> list[Value]:
    """The pointer and the mask, or the descriptor and the coordinates."""
    if "descriptor" in access.name:
        return [access.operands[0], *(value for value in access.operands[1:] if not value.type.shape)]
    mask = mask_of(access)
    return [access.operands[0], mask] if mask else [access.operands[0]]


def is_dot(op: Op) -> bool:
    return op.name in ("tt.dot", "tt.dot_scaled")


def _bounds(loop: Op) -> tuple[Value, ...]:
    return loop.operands[:3] if loop.name == "scf.for" else ()


def _flops(op: Op) -> int:
    if not op.operands:
        return 0
    first = op.operands[0].type
    if is_dot(op):
        return 2 * op.result.type.size * first.shape[-1]
    arithmetic = op.name.startswith(("arith.", "math.", "tt.extern", "tt.precise", "tt.reduce", "tt.scan"))
    moves_only = op.name in ("arith.extf", "arith.truncf", "arith.bitcast")
    return first.size if arithmetic and first.is_float and not moves_only else 0
