"""Reads from a compiled kernel everything that its arguments do not change.

The PTX says which instructions there are, and the TTIR how often they run. Source lines join the two.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from teco.worker.analysis.banks import BankConflictCounter
from teco.worker.analysis.instructions import tally
from teco.worker.analysis.layouts import KINDS, Kind, Layouts, ThreadLayout, read_layouts
from teco.worker.analysis.ptx import BasicBlock, Instruction, basic_blocks, local_array_bytes, without_slow_paths
from teco.worker.analysis.structure import Structure, has_constant_trips
from teco.worker.interpreter.parsing.nodes import Block, Op
from teco.worker.interpreter.parsing.parser import parse_module
from teco.worker.interpreter.pointers import item_size

_PTX_KINDS: dict[str, Kind] = {"ld": "load", "cp": "load", "st": "store", "atom": "atomic", "red": "atomic"}


@dataclass(frozen=True)
class Site:
    """How one load, store or atomic of the source was compiled."""

    layout: ThreadLayout | None
    width_bytes: int
    bypasses_l1: bool


@dataclass(frozen=True)
class Binary:
    """A compiled kernel's instruction counts, pipelining and accesses, mapped to its TTIR."""

    structure: Structure
    # Per loop that was not unrolled (None: outside loops), the fields of Instructions per run of a block.
    code: dict[Op | None, dict[Block, NDArray[np.float64]]]
    prefetch: dict[Op | None, int | None]  # None: pipelined, as deep as the launch's stages allow
    sites: dict[Op, Site]
    fma_dot_lines: set[int]
    uses_tensor_memory: bool  # Blackwell's dots, whose sizes the PTX does not show
    local_array_bytes: int

    def phase_of(self, block: Block) -> Op | None:
        return next((loop for loop in reversed(self.structure.scopes[block].loops) if loop in self.code), None)


@functools.lru_cache(maxsize=256)
def read_binary(ttir: str, ttgir: str, ptx: str) -> Binary:
    structure, layouts = Structure(parse_module(ttir)), read_layouts(ttgir)
    blocks = without_slow_paths(basic_blocks(ptx))
    instructions = [instruction for block in blocks for instruction in block.instructions]
    banks = BankConflictCounter(instructions)
    loops = _match_loops(structure, blocks)
    found: dict[tuple[Op | None, Block], dict[str, NDArray[np.float64]]] = defaultdict(dict)
    code: dict[Op | None, dict[Block, NDArray[np.float64]]] = {None: {}}
    prefetch: dict[Op | None, int | None] = {None: 0}
    for header, loop in loops.items():
        own = [block for block in blocks if block.loop == header]
        for block in own:
            copies = found[loop, _scope_of(block, loop, structure)]
            counts = np.array(dataclasses.astuple(tally(block.instructions, banks)), dtype=np.float64)
            copies[header] = copies.get(header, 0.0) + counts
        if loop:
            prefetch[loop] = _prefetch([instruction for block in own for instruction in block.instructions])
    for (loop, scope), copies in found.items():  # LLVM may have copied a loop; the copies share its trips
        code.setdefault(loop, {})[scope] = np.mean(list(copies.values()), axis=0)
    sites = dict(_sites(structure, layouts, instructions))
    tensor_memory = "tcgen05.mma" in ptx
    return Binary(structure, code, prefetch, sites, layouts.fma_dot_lines, tensor_memory, local_array_bytes(ptx))


def _match_loops(structure: Structure, blocks: list[BasicBlock]) -> dict[str, Op | None]:
    """The source loop of each PTX loop's header. A library function's own loops match none."""
    compiled: dict[str, set[int]] = defaultdict(set)
    for block in blocks:
        if block.loop:
            compiled[block.loop].update(instruction.line for instruction in block.instructions)
    in_source = {loop: {loop.line} for loop in structure.loops}
    for scope in structure.scopes.values():
        if scope.loops:
            in_source[scope.loops[-1]] |= scope.lines
    matches: dict[str, Op | None] = {"": None}
    for header, lines in compiled.items():
        taken = Counter(matches.values())
        candidates = [loop for loop in in_source if loop.line in lines] or [
            loop for loop in in_source if not taken[loop] and (lines & in_source[loop] or lines == {0})
        ]
        # A helper that is inlined twice gives two loops with the same lines; they keep their order.
        ranks = {
            loop: (len(lines & in_source[loop]) / len(lines | in_source[loop]), -taken[loop]) for loop in candidates
        }
        if ranks:
            matches[header] = max(ranks, key=ranks.__getitem__)
    # A loop with run-time bounds cannot have been unrolled, so it was fused into the loop around it.
    for scope in structure.scopes.values():
        if len(scope.loops) > 1:
            outer, inner = scope.loops[-2:]
            if inner.name == "scf.for" and inner not in matches.values() and not has_constant_trips(inner):
                matches = {header: inner if loop is outer else loop for header, loop in matches.items()}
    return matches


def _scope_of(block: BasicBlock, loop: Op | None, structure: Structure) -> Block:
    """The source block that accounts for most of a PTX block's lines; the outermost, if several do."""
    lines = Counter(instruction.line for instruction in block.instructions)
    votes = {
        candidate: sum(lines[line] for line in scope.lines)
        for candidate, scope in structure.scopes.items()
        if (scope.loops[-1] if scope.loops else None) is loop
    }
    return max(votes, key=votes.__getitem__)


def _prefetch(loop: list[Instruction]) -> int | None:
    commits = sum(instruction.opcode == "cp.async.commit_group" for instruction in loop)
    pending = [int(wait.operands, 0) for wait in loop if wait.opcode == "cp.async.wait_group"]
    if commits and pending:
        return min(pending) // commits + 1
    has_bulk_load = any(each.opcode.startswith("cp.async.bulk") and "mbarrier" in each.opcode for each in loop)
    return None if has_bulk_load else 0


def _sites(structure: Structure, layouts: Layouts, code: list[Instruction]) -> Iterator[tuple[Op, Site]]:
    by_line: dict[tuple[Kind, int], list[Instruction]] = defaultdict(list)
    for instruction in code:
        if ".global" in instruction.opcode and instruction.name in _PTX_KINDS:
            by_line[_PTX_KINDS[instruction.name], instruction.line].append(instruction)
    seen: Counter[object] = Counter()
    for op in structure.accesses:
        pointer = op.operands[0].type
        key = (KINDS[op.name], op.line, pointer.shape)
        options = layouts.accesses.get(key)
        layout = options[seen[key] % len(options)] if options else None
        seen[key] += 1
        compiled = by_line[key[:2]]
        element = item_size(pointer)
        adjacent = layout.elements_per_thread[layout.order[0]] if layout else pointer.size
        width = min(max((instruction.width for instruction in compiled), default=16), adjacent * element)
        bypass = "descriptor" in op.name or any(".cg" in instruction.opcode for instruction in compiled)
        yield op, Site(layout, max(width, element), bypass)
