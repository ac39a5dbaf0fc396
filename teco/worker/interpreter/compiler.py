"""Compiles a kernel's ops to Python closures, once, so that running it needs no look-ups."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from teco.worker.interpreter import pointers
from teco.worker.interpreter.dataflow import Dataflow, captures, uses
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.inspection.hints import ASSUME
from teco.worker.interpreter.number_formats import Operation
from teco.worker.interpreter.ops import (
    control,
    descriptors,
    dot,
    elementwise,
    inline_asm,
    memory_access,
    reductions,
    shapes,
)
from teco.worker.interpreter.ops.control import Body, Frame
from teco.worker.interpreter.parsing.nodes import Block, Op, Region, Value
from teco.worker.interpreter.schedule import hoist, split_invariant

Step = Callable[[Frame], None]
# Each wraps an op's operation in one that takes the launch's LaunchInspection first.
Inspectors = Mapping[Op, Callable[[Operation], Operation]]

_BUILDERS: dict[str, Callable[[Op], Operation]] = {
    **elementwise.BUILDERS,
    **shapes.BUILDERS,
    ASSUME: lambda op: lambda condition: None,
    "tt.dot": dot.build,
    "tt.elementwise_inline_asm": inline_asm.build,
    "tt.make_tensor_descriptor": descriptors.build,
}
_TERMINATORS = {
    "scf.yield",
    "scf.condition",
    "cf.br",
    "cf.cond_br",
    "tt.return",
    *(f"{name}.return" for name in reductions.BUILDERS),
}
_IGNORED = {"gpu.barrier", "ttg.barrier", "ttg.local_barrier", "tt.print"}


def pure_operation(op: Op, flow: Dataflow) -> Operation:
    """A function of the op's operands, followed by whatever its regions capture."""
    if op.name in reductions.BUILDERS:
        return reductions.BUILDERS[op.name](op, _combine_function(op, flow))
    builders = pointers.BUILDERS if op.results and op.results[0].type.is_pointer else _BUILDERS
    if op.name not in builders:
        raise UnsupportedKernel(f"the operation {op.name} (line {op.line}) is not supported")
    return builders[op.name](op)


def _combine_function(op: Op, flow: Dataflow) -> reductions.Combine:
    region = op.regions[0]
    for inner in region.walk():
        needs_launch = inner.name in memory_access.BUILDERS and inner.name != "tt.assert"
        if needs_launch or inner.name in ("scf.for", "scf.while", "cf.cond_br", "tt.call"):
            raise UnsupportedKernel(f"{inner.name} inside a combine function is not supported")
    block = region.blocks[0]
    ops = [inner for inner in block.ops if inner.name != "tt.assert"]  # overflow checks depend on the order
    whole = Block("", [*block.arguments, *captures(op)], ops)
    compiler = _Compiler(flow, [whole], {})
    body = compiler.block(whole)
    return lambda arguments: body(compiler.new_frame(None), arguments)


class Program:
    """A compiled kernel: a part that runs once for the launch, and a part that runs for each group of programs."""

    def __init__(self, flow: Dataflow, inspectors: Inspectors | None = None) -> None:
        first, *others = (hoist(block) for block in flow.module.entry.body.blocks)
        invariant, rest = split_invariant(first.ops, ())
        prologue, blocks = Block("", first.arguments, invariant), [Block("", [], rest), *others]
        self._compiler = _Compiler(flow, [prologue, *blocks], inspectors or {})
        self._prologue = self._compiler.block(prologue)
        self._body = self._compiler.graph(blocks)

    def prepare(self, launch: object, arguments: Sequence[Any]) -> Callable[[], object]:
        frame = self._compiler.new_frame(launch)
        self._prologue(frame, arguments)
        return lambda: self._body(frame, ())


def _inspected(operation: Operation) -> Operation:
    return lambda launch, *operands: operation(launch.inspection, *operands)


def _step(operation: Operation, sources: Sequence[int], targets: Sequence[int]) -> Step:
    if len(targets) == 1 and len(sources) == 1:
        (target,), (a,) = targets, sources

        def step(frame: Frame) -> None:
            frame[target] = operation(frame[a])

    elif len(targets) == 1 and len(sources) == 2:
        (target,), (a, b) = targets, sources

        def step(frame: Frame) -> None:
            frame[target] = operation(frame[a], frame[b])

    elif len(targets) == 1:
        (target,) = targets

        def step(frame: Frame) -> None:
            frame[target] = operation(*[frame[source] for source in sources])

    else:
        return _control_step(lambda frame, operands: operation(*operands) or (), sources, targets)
    return step


def _control_step(body: Body, sources: Sequence[int], targets: Sequence[int]) -> Step:
    def step(frame: Frame) -> None:
        for target, value in zip(targets, body(frame, [frame[source] for source in sources]), strict=True):
            frame[target] = value

    return step


class _Compiler:
    """Compiles one function. Slots are reused, which frees dead blocks while they are still in cache."""

    def __init__(self, flow: Dataflow, blocks: Sequence[Block], inspectors: Inspectors) -> None:
        self._flow = flow
        self._inspectors = inspectors
        self._use_counts = Counter(value for block in blocks for op in block.ops for value in uses(op))
        self._slots: dict[Value, int] = {}
        self._free: list[int] = []
        self._frame_size = 1

    def new_frame(self, launch: object) -> Frame:
        return [launch] + [None] * (self._frame_size - 1)

    def block(self, block: Block) -> Body:
        parameters = [self._slot(value) for value in block.arguments]
        used_by = [uses(op) for op in block.ops]
        remaining = Counter(value for values in used_by for value in values)
        local = {r for op in block.ops for r in op.results if remaining[r] == self._use_counts[r]}
        steps: list[Step] = []
        outputs: list[int] = []
        for op, used in zip(block.ops, used_by, strict=True):
            if op.name in _TERMINATORS:
                outputs = [self._slot(value) for value in used]
                break
            if op.name not in _IGNORED:
                steps.append(self._op(op))
            remaining.subtract(used)
            self._free += [self._slot(v) for v in dict.fromkeys(used) if v in local and not remaining[v]]

        def run(frame: Frame, arguments: Sequence[Any]) -> Sequence[Any]:
            for slot, value in zip(parameters, arguments, strict=True):
                frame[slot] = value
            for step in steps:
                step(frame)
            return [frame[slot] for slot in outputs]

        return run

    def graph(self, blocks: Sequence[Block]) -> Body:
        """Blocks that jump to each other, as an early return makes them."""
        compiled = {}
        for block in blocks:
            self._free = []  # blocks may run in any order
            compiled[block.label] = self.block(block), block.ops[-1]

        def run(frame: Frame, values: Sequence[Any]) -> Sequence[Any]:
            label = blocks[0].label
            while True:
                body, end = compiled[label]
                values = body(frame, values)
                if not end.successors:
                    return values
                frame[0].check_deadline()
                start, taken = len(end.operands), end.successors[0]
                if end.operands and not values[0].item():
                    start, taken = start + len(taken.operands), end.successors[1]
                label, values = taken.label, values[start : start + len(taken.operands)]

        return run

    def _slot(self, value: Value) -> int:
        if value not in self._slots:
            if not self._free:
                self._free.append(self._frame_size)
                self._frame_size += 1
            self._slots[value] = self._free.pop()
        return self._slots[value]

    def _op(self, op: Op) -> Step:
        sources = [self._slot(value) for value in op.operands]
        if op.name in control.BUILDERS or op.name == "tt.call":
            bodies = [self.block(region.blocks[0]) for region in op.regions]
            body = control.BUILDERS[op.name](op, *bodies) if bodies else self._call(op)
            return _control_step(body, sources, [self._slot(value) for value in op.results])
        if op.name in memory_access.BUILDERS:
            operation, sources = memory_access.BUILDERS[op.name](op, self._flow), [0, *sources]
        else:
            operation = pure_operation(op, self._flow)
            sources += [self._slot(value) for value in captures(op)]
        if op in self._inspectors:
            operation, sources = _inspected(self._inspectors[op](operation)), [0, *sources]
        return _step(operation, sources, [self._slot(value) for value in op.results])

    def _call(self, op: Op) -> Body:
        callee: Region = self._flow.module.functions[op.attributes["callee"]].body
        blocks = [hoist(block) for block in callee.blocks]
        compiler = _Compiler(self._flow, blocks, self._inspectors)
        body = compiler.graph(blocks)
        return lambda frame, arguments: body(compiler.new_frame(frame[0]), arguments)
