"""Hoists loop invariants, and groups the programs that can run side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from teco.worker.interpreter.dataflow import ATOMICS, CONTROL, Dataflow, reachable, steering
from teco.worker.interpreter.hazards import ProgramId
from teco.worker.interpreter.number_formats import Array
from teco.worker.interpreter.ops import memory_access
from teco.worker.interpreter.parsing.nodes import Block, Op, Region, Value

LANES_AT_ONCE = 1 << 16  # enough to hide numpy's cost per call, and few enough to stay in cache


def split_invariant(ops: Iterable[Op], varying: Iterable[Value]) -> tuple[list[Op], list[Op]]:
    """Separates the ops that depend on nothing that varies, and have no effect, from the rest."""
    varies = set(varying)
    invariant, rest = [], []
    for op in ops:
        is_pure = op.results and not op.regions and op.name not in memory_access.BUILDERS and op.name not in CONTROL
        if is_pure and varies.isdisjoint(op.operands):
            invariant.append(op)
        else:
            rest.append(op)
            varies.update(op.results)
    return invariant, rest


def hoist(block: Block) -> Block:
    """A copy with invariants moved out of loops, which Triton does only at a later stage."""
    ops: list[Op] = []
    for op in block.ops:
        if op.name in CONTROL and op.regions:
            op = replace(op, regions=[Region([hoist(inner) for inner in r.blocks]) for r in op.regions])
        if op.name == "scf.for":
            body = op.regions[0].blocks[0]
            invariant, body.ops = split_invariant(body.ops, body.arguments)
            ops += invariant
        ops.append(op)
    return Block(block.label, block.arguments, ops)


def largest_block(flow: Dataflow) -> int:
    return max((result.type.size for op in flow.ops for result in op.results), default=1)


class Grouping:
    """Splits a grid into lockstep groups: programs that take the same path, and do not read each other's results."""

    def __init__(self, flow: Dataflow) -> None:
        decisive = reachable((value for op in flow.ops for value in steering(op)), flow.inputs)
        self._divergent_axes = {
            memory_access.AXES.index(value.producer.keywords[0])
            for value in decisive
            if value.producer and value.producer.name == "tt.get_program_id"
        }
        communicates = flow.has_volatile_loads or any(
            flow.users[result] for op in flow.ops if op.name in ATOMICS for result in op.results
        )
        self._size = 1 if communicates else max(LANES_AT_ONCE // largest_block(flow), 1)

    def groups(self, grid: ProgramId) -> Iterator[Array]:
        """Arrays with a row of three ids for each program. Alone, programs run in the hardware's order."""
        apart = self._divergent_axes if self._size > 1 else set()
        outer = [size if axis in apart else 1 for axis, size in enumerate(grid)]
        x, y, z = (1 if axis in apart else size for axis, size in enumerate(grid))
        chunk = self._size * max(4096 // self._size, 1)
        for corner in np.ndindex(*outer[::-1]):
            for start in range(0, x * y * z, chunk):
                numbers = np.arange(start, min(start + chunk, x * y * z))
                ids = np.stack([numbers % x, numbers // x % y, numbers // (x * y)], axis=1) + corner[::-1]
                ids = ids.astype(np.int32)
                for first in range(0, len(ids), self._size):
                    yield ids[first : first + self._size]
