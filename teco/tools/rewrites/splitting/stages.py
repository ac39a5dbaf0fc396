"""What the rewrites that split a loop among programs have in common: when to, and the launches in stages.

The programs of one launch store their parts, and the next launch of the same kernel combines them. There are no
atomics, so repeated calls give equal bits.
"""

import ast
import copy
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from teco.records.profile import Launch
from teco.tools.knobs.autotune import autotuner
from teco.tools.knobs.module import decorator, heuristics
from teco.tools.knobs.syntax import (
    argument,
    calls,
    constant,
    find_all,
    is_variable,
    mentioned,
    names,
    parameters,
    stored,
)
from teco.tools.rewrites.analysis.accesses import may_repeat
from teco.tools.rewrites.analysis.grids import LaunchGrid, grid_of, set_axis
from teco.tools.rewrites.analysis.loops import Advance
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, address, program_ids, require, unused_name
from teco.tools.rewrites.host import remove_autotuner

PART_DTYPES = ("float32", "float64", "int32", "int64")
GRID_AXES = 3
_ENOUGH_PROGRAMS = 512  # a few for each SM
_LONG_PROGRAM_BYTES = 2**17  # a shorter one ends in about the time that another launch takes
_MOST_SPLITS = 128
_MOST_PARTS = 4096  # within a factor of two, unless there are more programs than that


@dataclass(frozen=True)
class PartBuffer:
    """Holds one block for each program."""

    name: str
    dtype: str  # as the host spells it
    shape: tuple[ast.expr, ...]  # of a block, as the kernel spells it


def split_where_starved(draft: RewriteDraft, split: Callable[[RewriteDraft, ast.FunctionDef, int], None]) -> None:
    """Calls `split` with a number of splits, for each kernel that leaves most SMs idle."""
    for original, launches in list(draft.kernels.items()):
        starved = [launch for launch in launches if is_starved(launch)]
        if launches and not starved:
            continue
        # The host sizes the buffers of the parts, so it may have to know what an autotuner would choose.
        for keeps_autotuner in (True, False):
            with draft.attempt(original) as kernel:
                require(not calls(kernel, *ATOMICS, "debug_barrier") and not find_all(kernel, ast.While))
                require(
                    not any(
                        calls(each, "load", "store", "program_id", *ATOMICS) for each in draft.module.helpers(kernel)
                    )
                )
                if not keeps_autotuner:
                    tuner = autotuner(draft.module, draft.sites(kernel)[0], starved)
                    require(tuner and remove_autotuner(draft, kernel, tuner))
                split(draft, draft.apply_edits(kernel), splits_for(starved))
                break


def is_starved(launch: Launch) -> bool:
    programs = math.prod(launch.grid)
    return 0 < programs <= _ENOUGH_PROGRAMS // 2 and launch.work.bytes_moved >= programs * _LONG_PROGRAM_BYTES


def splits_for(launches: Sequence[Launch]) -> int:
    """Enough to fill the GPU."""
    fewest = min((math.prod(launch.grid) for launch in launches), default=16)
    return min(1 << max(_ENOUGH_PROGRAMS // fewest, 1).bit_length() - 1, _MOST_SPLITS)


def free_axis(kernel: ast.FunctionDef, grid: LaunchGrid) -> int:
    """The first that the author does not use, or GRID_AXES."""
    axis = len(grid.axes)
    used = [constant(argument(call, 0, "axis")) for call in calls(kernel, "program_id", "num_programs")]
    while axis and constant(grid.axes[axis - 1]) == 1 and axis - 1 not in used:
        axis -= 1
    require(all(each is not None and each < axis for each in used))
    return axis


def sole_grid(draft: RewriteDraft, kernel: ast.FunctionDef, new_names: Sequence[str]) -> LaunchGrid:
    """Of a kernel that is launched in one place, where the new names are free."""
    require(len(set(new_names)) == len(new_names) and draft.can_extend(kernel, *new_names))
    sites = draft.sites(kernel)
    grid = grid_of(draft.module, sites[0])
    if not grid or len(sites) > 1:
        raise DeclinedError
    require(names(grid.site.host).isdisjoint([*new_names, "stage"]) and not grid.site.compiled_launch)
    return grid


def require_own_elements(draft: RewriteDraft, kernel: ast.FunctionDef, loop: ast.For, moving: Collection[str]) -> None:
    """Each trip must store to elements of its own."""

    def moves(node: ast.AST) -> bool:
        return not {*draft.variables_behind(loop, node), *stored(node)}.isdisjoint(moving)

    for store in calls(loop, "store"):
        require(moves(address(store)) and not may_repeat(draft, kernel, store, moves))


def share_first_axis(draft: RewriteDraft, kernel: ast.FunctionDef, axes: int) -> str:
    """Makes room for the splits on the grid's first axis. It returns the number of a program among all of them."""
    for call in program_ids(kernel, 0):
        is_operand = isinstance(draft.module.parents[call], ast.BinOp | ast.Attribute | ast.UnaryOp | ast.Subscript)
        text = f"{draft.editor.text(call)} // SPLITS"
        draft.editor.replace(call, f"({text})" if is_operand else text)
    part = f"tl.program_id({axes - 1}).to(tl.int64)"
    for axis in reversed(range(axes - 1)):
        part = f"{f'({part})' if '+' in part else part} * tl.num_programs({axis}) + tl.program_id({axis})"
    return part


def skipping(draft: RewriteDraft, kernel: ast.FunctionDef, variable: str, advance: Advance, trips: str) -> str:
    """The statement that moves a pointer or an offset on by so many trips."""
    distance = moved_by(draft, kernel, variable, trips, advance.amount)
    is_block_pointer = isinstance(advance.amount, ast.Tuple | ast.List)
    return (
        f"{variable} = tl.advance({variable}, {distance})"
        if is_block_pointer
        else f"{variable} {advance.sign}= {distance}"
    )


def moved_by(draft: RewriteDraft, kernel: ast.FunctionDef, variable: str, trips: str, amount: ast.expr) -> str:
    """How far a pointer or an offset moves in so many trips, which may be more than 32 bits hold."""
    if isinstance(amount, ast.Tuple | ast.List):
        offsets = ["0" if constant(each) == 0 else f"{trips} * {draft.operand(each)}" for each in amount.elts]
        return f"[{', '.join(offsets)}]"
    if constant(amount) == 1:
        return trips
    sources = draft.module.sources_of(kernel, [ast.Name(variable, ast.Load())])
    wide = f"tl.cast({trips}, tl.int64) * {draft.operand(amount)}"
    if any(names(each) & draft.pointers(kernel) and not calls(each, "load") for each in sources):
        return wide
    # Triton makes a constant of an argument that is 1, and that has no dtype.
    return f"{trips} * {draft.operand(amount)}" if variable in parameters(kernel) else f"({wide}).to({variable}.dtype)"


def launch_in_stages(
    draft: RewriteDraft, grid: LaunchGrid, axis: int, splits: int, buffers: Sequence[PartBuffer], stages: int
) -> None:
    """Passes SPLITS and any buffers and STAGE. An `axis` that counts programs already gets SPLITS times as many."""
    site, statement = grid.site, draft.module.statement(grid.site.call)
    require(isinstance(statement, ast.Expr) and draft.editor.owns_its_lines(statement))
    setup, keywords = [f"SPLITS = {splits}"], {each.name: each.name for each in buffers} | {"SPLITS": "SPLITS"}
    allocations = []
    if buffers:
        require("torch" in draft.module.global_names)
        given = {name: value for name, value in site.arguments.items() if name in draft.pointers(site.kernel)}
        require(tensors := [value.id for value in given.values() if isinstance(value, ast.Name)])
        for name, value in given.items():
            if not isinstance(value, ast.Name):  # or each stage would compute it again
                tensors.append(unused_name(name, site.host, [*tensors, *keywords]))
                allocations.append(f"{tensors[-1]} = {ast.unparse(value)}")
                draft.editor.replace(value, tensors[-1])
        host = _HostSizes(grid)
        programs = [host.text(count, is_kernels=False) for count in grid.axes if constant(count) != 1]
        if programs and any(each.shape for each in buffers):  # a large call would fill the memory with parts
            count = " * ".join(text if text.isidentifier() or len(programs) == 1 else f"({text})" for text in programs)
            setup = [f"SPLITS = min({splits}, triton.next_power_of_2({_MOST_PARTS} // max(1, {count}) or 1))"]
        for each in buffers:
            size = ", ".join([*programs, "SPLITS", *(host.text(size, is_kernels=True) for size in each.shape)])
            allocations.append(f"{each.name} = torch.empty({size}, dtype={each.dtype}, device={tensors[0]}.device)")
        for name in host.literals:  # so that the tuner changes a buffer's size with the block
            setup.insert(0, f"{name} = {draft.editor.text(site.arguments[name])}")
            draft.editor.replace(site.arguments[name], name)
        keywords["STAGE"] = "stage"
    factors = [f"{draft.operand(count)} * " for count in grid.axes[axis : axis + 1] if constant(count) != 1]
    set_axis(draft, grid, axis, "".join([*factors, "SPLITS"]), *setup)
    if buffers:
        draft.insert_before(statement, *allocations)
        draft.nest(statement, f"for stage in range({stages}):")
    draft.editor.add_keywords(site.call, keywords)


class _HostSizes(ast.NodeTransformer):
    """Spells a size of the kernel, or of a grid function, in the host's variables."""

    def __init__(self, grid: LaunchGrid) -> None:
        self.grid, self.is_kernels = grid, False
        self.literals: dict[str, None] = {}  # the arguments that need a variable first

    def text(self, size: ast.expr, is_kernels: bool) -> str:
        self.is_kernels = is_kernels
        require(not (is_kernels and find_all(size, ast.Call)))
        result = self.visit(copy.deepcopy(size))
        require(self.grid.meta not in names(result))
        return ast.unparse(result)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._argument(mentioned(node)) if is_variable(node.value, self.grid.meta) else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._argument(node.id) if self.is_kernels else node

    def _argument(self, parameter: str) -> ast.expr:
        site = self.grid.site
        if parameter not in site.arguments:
            return self._unpacked(parameter)
        if isinstance(value := site.arguments[parameter], ast.Name):
            return value
        require(parameter not in [name.id for name in find_all(site.host, ast.Name)])
        self.literals[parameter] = None
        return ast.Name(parameter)

    def _unpacked(self, parameter: str) -> ast.expr:
        """From the launch's `**config`, where nothing else can give it."""
        kernel, call = self.grid.site.kernel, self.grid.site.call
        require(parameters(kernel).get(parameter, True) is None and parameter not in heuristics(kernel))
        require(not decorator(kernel, "autotune") and not find_all(call, ast.Starred))
        tables = [item.value for item in call.keywords if item.arg is None]
        require(len(tables) == 1 and isinstance(tables[0], ast.Name))
        return ast.Subscript(tables[0], ast.Constant(parameter))
