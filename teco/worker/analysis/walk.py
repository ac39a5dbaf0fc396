"""Follows a kernel's control flow for sampled programs, without running its loops.

A loop's trip count comes from its bounds. Its body is visited for a few trips at once, with every carried value
taken to grow by the same amount on each trip, as pointers and counters do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from teco.worker.analysis.structure import Structure, loop_body, yielded
from teco.worker.analysis.values import Array, IndexEvaluator, SampledValue
from teco.worker.interpreter.dataflow import address_operands, reachable
from teco.worker.interpreter.memory import Argument, Pointer
from teco.worker.interpreter.parsing.nodes import Block, Op, Region, Value

GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, whatever period a kernel's indices have
_MAX_SAMPLED_DEPTH = 4


@dataclass(frozen=True)
class SamplingPlan:
    """The programs, loop trips and tile elements that a Walk samples."""

    programs: Array  # linear indices
    trips: tuple[int, ...] = ()  # how many trips of a loop, by depth; beyond these, only the first
    steps: int = 0  # how finely each axis of a tile
    addresses: bool = True


@dataclass(frozen=True)
class LoopVisit:
    axis: int  # among the sample axes
    trips: Array
    sampled: Array  # the numbers of the sampled trips


@dataclass(frozen=True)
class AccessVisit:
    pointers: SampledValue
    mask: SampledValue | None
    runs: Array  # how many executions each sample stands for
    loops: tuple[LoopVisit, ...]


class Walk:
    """One sampled pass over a kernel, which records how often each block runs and where each access points."""

    def __init__(self, structure: Structure, grid: Sequence[int], arguments: Sequence[Argument], plan: SamplingPlan):
        self.runs: dict[Block, Array] = {}  # for each sampled program
        self.entries: dict[Op, Array] = {}
        self.visits: dict[Op, AccessVisit] = {}
        self.guessed_loops: set[int] = set()  # source lines
        self.guessed_branches: set[int] = set()
        self._structure, self._grid, self._plan = structure, grid, plan
        self._needed = structure.addressing if plan.addresses else structure.control
        self._loop_axes = min(structure.depth, _MAX_SAMPLED_DEPTH)
        self._programs = plan.programs.reshape((1,) * self._loop_axes + (-1,))
        self._loops: tuple[LoopVisit, ...] = ()
        self._recording = True
        self._values: dict[Value, SampledValue] = {}
        parameters = structure.module.entry.arguments
        given = dict(zip(parameters, arguments, strict=False))
        self.buffers = {name: value.buffer for name, value in given.items() if isinstance(value, Pointer)}
        self._evaluator = IndexEvaluator(self._programs.ndim, plan.steps, self.buffers, structure.control)
        self._bind_parameters(parameters, given)
        with np.errstate(all="ignore"):  # masked lanes and skipped branches may divide by zero
            self._region(structure.module.entry.body, np.ones(self._programs.shape))

    def _bind_parameters(self, parameters: list[Value], given: dict[Value, Argument]) -> None:
        for parameter, argument in given.items():
            if isinstance(argument, Pointer):
                address = np.full((1,) * self._programs.ndim, argument.buffer.address + argument.offset_bytes)
                self._values[parameter] = SampledValue(address, base=parameter)
            elif parameter in self._needed or abs(argument) < 2**63:
                constant = self._evaluator.constant(argument, replace(parameter.type, shape=()))
                self._values[parameter] = SampledValue(constant)
        for index, parameter in enumerate(parameters):
            if parameter.type.container == "tensordesc":  # its sizes and strides are the next parameters
                parts = self._get(parameters[index:])
                self._values[parameter] = self._evaluator.descriptor(parts, len(parameter.type.shape))

    def _get(self, values: Sequence[Value]) -> list[SampledValue]:
        return [self._values.get(value) or self._evaluator.guess(value) for value in values]

    def _bind(self, values: Sequence[Value], samples: Sequence[SampledValue]) -> None:
        self._values.update(pair for pair in zip(values, samples, strict=True) if pair[0] in self._needed)

    def _record(self, table: dict[Block, Array] | dict[Op, Array], key: Block | Op, runs: Array) -> None:
        if self._recording:
            total = runs.reshape(-1, runs.shape[-1]).sum(axis=0)
            table[key] = table.get(key, 0.0) + total  # type: ignore[index, arg-type]

    def _region(self, region: Region, runs: Array) -> None:
        """Early returns make a function's body a graph of blocks, which has no cycles."""
        blocks = {block.label: block for block in region.blocks}
        reached = {region.blocks[0]: runs}
        for block in region.blocks:
            if block not in reached:
                continue
            self._block(block, reached[block])
            branch = block.ops[-1]
            targets = [blocks[successor.label] for successor in branch.successors]
            shares: Sequence[Array | float] = [1.0] * len(targets)
            if branch.name == "cf.cond_br":
                taken = self._condition(branch, *(_size(target, blocks) for target in targets))
                shares = [taken, ~taken]
            for successor, target, share in zip(branch.successors, targets, shares, strict=True):
                samples = self._get(successor.operands)
                if target in reached:
                    samples = _merge(reached[block] * share > 0, samples, self._get(target.arguments))
                self._bind(target.arguments, samples)
                reached[target] = reached.get(target, 0.0) + reached[block] * share

    def _block(self, block: Block, runs: Array) -> None:
        self._record(self.runs, block, runs)
        for op in block.ops:
            if op.name == "scf.for":
                self._for(op, runs)
            elif op.name == "scf.while":
                self._while(op, runs)
            elif op.name == "scf.if":
                self._if(op, runs)
            elif op.name == "tt.call":
                callee = self._structure.module.functions[op.attributes["callee"]]
                self._bind(callee.arguments, self._get(op.operands))
                self._region(callee.body, runs)
            elif len(op.results) == 1 and op.result in self._needed:
                self._values[op.result] = self._evaluate(op)
            if self._recording and self._plan.addresses and op in self._structure.accesses:
                self._visit(op, runs)

    def _evaluate(self, op: Op) -> SampledValue:
        if op.name not in ("tt.get_program_id", "tt.get_num_programs"):
            return self._evaluator.evaluate(op, self._get(op.operands))
        axis = "xyz".index(op.keywords[0])
        if op.name == "tt.get_num_programs":
            return SampledValue(self._evaluator.constant(self._grid[axis], op.result.type))
        return SampledValue(self._programs // int(np.prod(self._grid[:axis])) % self._grid[axis])

    def _visit(self, op: Op, runs: Array) -> None:
        pointers, *rest = self._get(address_operands(op))
        mask = rest[0] if rest else None
        if "descriptor" in op.name:
            if not pointers.extents:
                return
            pointers, mask = self._evaluator.tile_of(pointers, rest, op.operands[0].type)
        self.visits[op] = AccessVisit(pointers, mask, runs, self._loops)

    def _condition(self, branch: Op, then_size: int, else_size: int) -> Array:
        """A data-dependent branch takes the side with more code, as the other is usually an early exit."""
        condition = self._get(branch.operands)[0]
        if not condition.guessed:
            return condition.array.astype(bool)
        self.guessed_branches.add(branch.line)
        return np.asarray(condition.array.astype(bool) & (then_size >= else_size))

    def _if(self, op: Op, runs: Array) -> None:
        sizes = [sum(1 for _ in region.walk()) for region in op.regions]
        taken = self._condition(op, sizes[0], sum(sizes[1:]))
        for region, share in zip(op.regions, (taken, ~taken), strict=False):
            self._block(region.blocks[0], runs * share)
        if op.results:
            chosen, other = (self._get(yielded(region.blocks[0])) for region in op.regions)
            self._bind(op.results, _merge(taken, chosen, other))

    def _for(self, op: Op, runs: Array) -> None:
        lower, upper, step, *initial = self._get(op.operands)
        body = loop_body(op)
        trips = np.maximum(-((lower.array - upper.array) // step.array), 0)
        if lower.guessed or upper.guessed or step.guessed:
            self.guessed_loops.add(op.line)
            trips = np.maximum(trips, 1)
        following = initial
        if not self._needed.isdisjoint(body.arguments[1:]):
            self._bind(body.arguments, [lower, *initial])
            self._probe(body)
            following = self._get(yielded(body))
        visit, inner_runs = self._sample_trips(op, trips, runs)
        index = replace(lower, array=lower.array + visit.sampled * step.array)
        self._bind(body.arguments, [index, *_advance(initial, following, visit.sampled)])
        self._inside(visit, body, inner_runs)
        self._bind(op.results, _advance(initial, following, trips))

    def _while(self, op: Op, runs: Array) -> None:
        before, body = op.regions[0].blocks[0], loop_body(op)
        forwarded = before.ops[-1].operands[1:]
        initial = self._get(op.operands)
        first_gap = self._gap(before, initial)
        self._bind(body.arguments, self._get(forwarded))
        self._probe(body)
        following = self._get(yielded(body))
        second_gap = self._gap(before, following)
        if first_gap is None or second_gap is None:
            self.guessed_loops.add(op.line)
            trips = np.ones_like(self._programs)
        else:
            closing = first_gap - second_gap
            trips = np.where(first_gap > 0, np.where(closing > 0, -(-first_gap // closing), 1), 0)
        visit, inner_runs = self._sample_trips(op, trips, runs)
        self._bind(before.arguments, _advance(initial, following, visit.sampled))
        self._inside(visit, before, inner_runs)
        self._bind(body.arguments, self._get(forwarded))
        self._inside(visit, body, inner_runs)
        self._gap(before, _advance(initial, following, trips))
        self._bind(op.results, self._get(forwarded))

    def _gap(self, before: Block, state: Sequence[SampledValue]) -> Array | None:
        """How far a while loop is from its end in some state, if its condition compares known integers."""
        self._bind(before.arguments, state)
        self._probe(before)
        comparison = before.ops[-1].operands[0].producer
        if not comparison or comparison.name != "arith.cmpi":
            return None
        left, right = self._get(comparison.operands)
        if left.guessed or right.guessed:
            return None
        gap = right.array.astype(np.int64) - left.array
        gaps = {"lt": gap, "le": gap + 1, "gt": -gap, "ge": 1 - gap, "ne": abs(gap)}
        return gaps.get(comparison.keywords[0][-2:])

    def _probe(self, block: Block) -> None:
        recording, self._recording = self._recording, False
        self._block(block, np.ones((1,) * self._programs.ndim))
        self._recording = recording

    def _sample_trips(self, loop: Op, trips: Array, runs: Array) -> tuple[LoopVisit, Array]:
        self._record(self.entries, loop, runs * (trips > 0))
        depth = len(self._loops)
        if depth >= len(self._plan.trips):
            return LoopVisit(depth, trips, np.zeros((1,) * trips.ndim, dtype=np.int64)), runs * trips
        count = self._plan.trips[depth]
        strata = np.arange(count).reshape((1,) * depth + (-1,) + (1,) * (self._loop_axes - depth))
        jitter = (np.arange(self._programs.size) * GOLDEN_RATIO * (depth + 2) + 0.5) % 1
        sampled = ((strata + jitter) / count * trips).astype(np.int64)
        return LoopVisit(depth, trips, sampled), runs * trips * np.full(sampled.shape, 1 / count)

    def _inside(self, visit: LoopVisit, block: Block, runs: Array) -> None:
        outer, self._loops = self._loops, (*self._loops, visit)
        self._block(block, runs)
        self._loops = outer


def _size(block: Block, blocks: dict[str, Block]) -> int:
    """The number of ops in all blocks that can be reached from this one."""
    ahead = reachable([block], lambda each: [blocks[successor.label] for successor in each.ops[-1].successors])
    return sum(len(each.ops) for each in ahead)


def _merge(condition: Array, chosen: Sequence[SampledValue], other: Sequence[SampledValue]) -> list[SampledValue]:
    return [
        replace(a, array=np.where(condition, a.array, b.array), guessed=a.guessed or b.guessed)
        for a, b in zip(chosen, other, strict=True)
    ]


def _advance(initial: Sequence[SampledValue], following: Sequence[SampledValue], trips: Array) -> list[SampledValue]:
    """Carried values after some trips, from their values before and after the first."""
    states = []
    for first, second in zip(initial, following, strict=True):
        array = first.array
        if array.dtype == np.int64 and second.array.dtype == np.int64:
            growth = second.array - array
            if growth.any():
                # Keeping a uniform growth small saves most of the work on a tile of pointers.
                array = array + (growth.flat[0] if growth.min() == growth.max() else growth) * trips
        states.append(replace(first, array=array, guessed=first.guessed or second.guessed))
    return states
