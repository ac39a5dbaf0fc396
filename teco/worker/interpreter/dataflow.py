from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from teco.worker.interpreter.ops.inline_asm import is_fence
from teco.worker.interpreter.parsing.nodes import IrFunction, IrModule, Op, Value

_Node = TypeVar("_Node")

LOADS = frozenset({"tt.load", "tt.descriptor_load", "tt.descriptor_gather"})
STORES = frozenset({"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"})
ATOMICS = frozenset({"tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce"})
ACCESSES = LOADS | STORES | ATOMICS
# Ops that only hand values on, apart from their `steering` operands.
CONTROL = frozenset(
    {"scf.for", "scf.while", "scf.if", "scf.yield", "scf.condition", "cf.br", "cf.cond_br", "tt.call", "tt.return"}
)


def steering(op: Op) -> Sequence[Value]:
    """The operands that control flow depends on: a loop's bounds, or a branch's condition."""
    if op.name == "scf.for":
        return op.operands[:3]
    return op.operands[:1] if op.name in ("scf.if", "scf.condition", "cf.cond_br") else ()


def mask_of(access: Op) -> Value | None:
    position = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(access.name, len(access.operands))
    return access.operands[position] if position < len(access.operands) else None


def address_operands(access: Op) -> list[Value]:
    """The pointer and its mask, or the descriptor and the block's offsets."""
    if "descriptor" in access.name:
        return list(access.operands if access.name in LOADS else access.operands[:-1])
    mask = mask_of(access)
    return [access.operands[0], mask] if mask else [access.operands[0]]


def uses(op: Op) -> list[Value]:
    """Every value that the op reads, in its regions too."""
    return [value for each in (op, *op.nested_ops()) for value in _direct_uses(each)]


def captures(op: Op) -> list[Value]:
    """The values from outside that the op's regions read."""
    nested = op.nested_ops()
    blocks = [block for each in (op, *nested) for region in each.regions for block in region.blocks]
    inside = {value for block in blocks for value in block.arguments}
    inside.update(result for inner in nested for result in inner.results)
    return list(dict.fromkeys(value for inner in nested for value in _direct_uses(inner) if value not in inside))


def reachable(starts: Iterable[_Node], neighbours: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in seen:
                seen.add(value)
                pending.append(value)
    return seen


class Dataflow:
    """A module's def-use graph, including the values that control flow passes on."""

    def __init__(self, module: IrModule) -> None:
        self.module = module
        self.ops = [op for function in module.functions.values() for op in function.body.walk()]
        self.users: dict[Value, list[Op]] = defaultdict(list)
        # Control flow hands a value on unchanged, to a block argument or to a result.
        self.handed_from: dict[Value, list[Value]] = defaultdict(list)
        self.handed_to: dict[Value, list[Value]] = defaultdict(list)
        for function in module.functions.values():
            for op in function.body.walk():
                for value in _direct_uses(op):
                    self.users[value].append(op)
                if op.name in CONTROL:
                    self._link(op, function)
        self.has_volatile_loads = any(op.attributes.get("isVolatile") == "true" for op in self.ops)
        self.has_fences = any(is_fence(op) for op in self.ops)

    def outer_ops(self) -> list[Op]:
        """All but those in the combine functions of reductions and scans."""
        combining = [region for op in self.ops if op.name not in CONTROL for region in op.regions]
        inner = {op for region in combining for op in region.walk()}
        return [op for op in self.ops if op not in inner]

    def inputs(self, value: Value) -> Sequence[Value]:
        """What the value is computed from, apart from the branch conditions that led there."""
        op = value.producer
        if op is None or op.name in CONTROL:
            return self.handed_from[value]
        return [*op.operands, *captures(op)] if op.regions else op.operands

    def arguments_behind(self, accesses: Iterable[Op]) -> tuple[frozenset[int], bool]:
        """Which arguments the accesses go through, and whether some go through a plain integer instead."""

        def pointer_inputs(value: Value) -> Sequence[Value]:
            op = value.producer
            if op is not None and op.name in ACCESSES:
                return ()
            if _is_address(value) and (op is None or op.name != "tt.int_to_ptr"):
                return [source for source in self.inputs(value) if _is_address(source)]
            return self.inputs(value)

        found = reachable((op.operands[0] for op in accesses), pointer_inputs)
        arguments = self.module.entry.arguments
        return (
            frozenset(i for i, value in enumerate(arguments) if value in found and _is_address(value)),
            any(value.producer and value.producer.name == "tt.int_to_ptr" for value in found),
        )

    def _hand(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self.handed_from[target].append(source)
            self.handed_to[source].append(target)

    def _link(self, op: Op, function: IrFunction) -> None:
        blocks = [region.blocks[0] for region in op.regions]
        ends = [b.ops[-1].operands if b.ops and b.ops[-1].name in CONTROL else () for b in blocks]
        if op.name == "scf.for":
            for sources in (op.operands[3:], ends[0]):
                self._hand(sources, blocks[0].arguments[1:])
                self._hand(sources, op.results)
        elif op.name == "scf.while":
            self._hand(op.operands, blocks[0].arguments)
            self._hand(ends[1], blocks[0].arguments)
            self._hand(ends[0][1:], blocks[1].arguments)
            self._hand(ends[0][1:], op.results)
        elif op.name == "scf.if":
            for sources in ends:
                self._hand(sources, op.results)
        elif op.name == "tt.call" and (callee := self.module.functions.get(op.attributes["callee"])):
            self._hand(op.operands, callee.arguments)
            for inner in callee.body.walk():
                if inner.name == "tt.return":
                    self._hand(inner.operands, op.results)
        for successor in op.successors:
            for block in function.body.blocks:
                if block.label == successor.label:
                    self._hand(successor.operands, block.arguments)


def _direct_uses(op: Op) -> list[Value]:
    return [*op.operands, *(value for successor in op.successors for value in successor.operands)]


def _is_address(value: Value) -> bool:
    return value.type.is_pointer or bool(value.type.container)
