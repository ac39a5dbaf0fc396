"""Turns a kernel that holds a whole row in one block into one that loops over tiles of the row.

The loops cover the author's block with its padding, so only the order of a sum changes.
"""

import ast
import math

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.syntax import argument, called, calls, evaluate, find_all, parameters
from teco.tools.rewrites.analysis.accesses import may_repeat, overwrites, shared_tensors
from teco.tools.rewrites.analysis.grids import whole_blocks
from teco.tools.rewrites.draft import ATOMICS, RewriteDraft, require, unused_name
from teco.tools.rewrites.tiling.accumulators import START, TILE
from teco.tools.rewrites.tiling.float_values import FloatValues
from teco.tools.rewrites.tiling.loop_writer import LoopWriter
from teco.tools.rewrites.tiling.row_values import RowValues, operand_of, simple_statements

_LIMIT = f"MAX_{TILE}"
_LONG_ROW = 8192
_TILE_ELEMENTS, _TILE_WARPS = 2048, 4
_SHORTEST_TILE = 64


def tile_rows(draft: RewriteDraft) -> None:
    for original, launches in list(draft.kernels.items()):
        if any(launch.resources.spill_bytes for launch in launches) or not launches:
            with draft.attempt(original) as kernel:
                loop_over_row(draft, kernel)


def loop_over_row(draft: RewriteDraft, kernel: ast.FunctionDef) -> ast.FunctionDef:
    """Returns the edited kernel."""
    plain = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return | ast.Pass
    require(all(isinstance(each, plain) and draft.editor.owns_its_lines(each) for each in simple_statements(kernel)))
    require(not calls(kernel, *ATOMICS, "debug_barrier") and not find_all(kernel, ast.For))
    require(not any(calls(each, "load", "store", *ATOMICS) for each in draft.module.helpers(kernel)))
    dtypes = [dtype for launch in draft.kernels[kernel] for dtype in launch.pointers.values()]
    require("float64" not in dtypes and "float64" not in ast.unparse(kernel))  # the accumulators are float32
    require(draft.can_extend(kernel, TILE, _LIMIT, START))
    require(not any(site.compiled_launch for site in draft.sites(kernel)))
    block, tile = _whole_row_block(draft, kernel)
    while _name_a_reduction(draft, kernel, row := RowValues(draft, kernel, block)):
        kernel = draft.apply_edits(kernel)
    require(row.reductions and all(map(FloatValues(draft, kernel).is_float, map(operand_of, row.reductions))))
    require(row.variables.isdisjoint(parameters(kernel)))
    _require_same_values(draft, kernel, row)
    draft.prepend(kernel, f"{TILE}: tl.constexpr = {block} if {block} < {_LIMIT} else {_LIMIT}")
    LoopWriter(draft, kernel, row).write()
    draft.add_parameters(kernel, [f"{_LIMIT}: tl.constexpr"])
    for site in draft.sites(kernel):
        if warps := argument(site.call, None, "num_warps"):  # they were chosen for the whole row
            draft.editor.replace(warps, str(_TILE_WARPS))
        draft.editor.add_keywords(site.call, {_LIMIT: str(tile)})
    return draft.apply_edits(kernel)


def _whole_row_block(draft: RewriteDraft, kernel: ast.FunctionDef) -> tuple[str, int]:
    """The longest block that the grid does not follow, and a tile for it."""
    body = footprint(kernel, draft.module.kernels, {})
    require(blocks := whole_blocks(draft, kernel, body))
    if not draft.kernels[kernel]:
        return blocks[-1], _TILE_ELEMENTS
    launched = [{name: n for name, n in each.constants.items() if type(n) is int} for each in draft.kernels[kernel]]
    block, sizes = max(((each, at) for each in blocks for at in launched), key=lambda pair: pair[1].get(pair[0], 0))
    require(sizes.get(block, 0) >= _LONG_ROW)
    rows = [math.prod(evaluate(size, sizes | {block: 1}) for size in shape) for shape in body.shapes]
    return block, max(_TILE_ELEMENTS // int(max(filter(math.isfinite, rows), default=1)), _SHORTEST_TILE)


def _name_a_reduction(draft: RewriteDraft, kernel: ast.FunctionDef, row: RowValues) -> bool:
    """Gives a statement of its own to one that would end up inside a loop, as in `x - tl.max(x)`."""
    for call in row.reductions:
        if row.reductions_in(call) == [call] and row.is_in_loop(call):
            statement, name = draft.module.statement(call), unused_name(f"row_{called(call)}", kernel)
            draft.insert_before(statement, f"{name} = {ast.unparse(call)}")
            draft.editor.replace(call, name)
            return True
    return False


def _require_same_values(draft: RewriteDraft, kernel: ast.FunctionDef, row: RowValues) -> None:
    """The row's loads are repeated later, and its stores are put off to the end."""
    for store, other in shared_tensors(draft, kernel):
        if row.is_in_loop(store) and row.is_in_loop(other):
            require(overwrites(kernel, store, other) or (called(other) == "store" and overwrites(kernel, other, store)))
            require(not may_repeat(draft, kernel, store, row.varies))
        elif row.is_in_loop(store):
            require(other.lineno < store.lineno)
        else:
            require(not row.is_in_loop(other))
