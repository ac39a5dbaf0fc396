"""Shares a block's columns among several programs, where no column depends on another.

Nothing has to be combined afterwards, so it stays one launch.
"""

import ast
import math

from teco.records.profile import Launch
from teco.tools.knobs.footprint import Footprint, footprint
from teco.tools.knobs.syntax import called, calls, evaluate, find_all, names
from teco.tools.rewrites.analysis.accesses import shared_tensors
from teco.tools.rewrites.analysis.grids import set_axis, whole_blocks
from teco.tools.rewrites.draft import ATOMICS, RewriteDraft, address, require, unused_name
from teco.tools.rewrites.splitting.stages import (
    GRID_AXES,
    free_axis,
    is_starved,
    share_first_axis,
    sole_grid,
    splits_for,
)
from teco.tools.rewrites.tiling.row_values import MAKERS, RowValues, tile_of

_TILE, _FIRST = "COLUMN_TILE", "first_column"
_NARROWEST = 16  # as a dot needs
_MOST_ELEMENTS = 4096  # of a program's largest block


def split_columns(draft: RewriteDraft) -> None:
    for stale, launches in list(draft.kernels.items()):
        slow = [each for each in launches if is_starved(each) or each.resources.spill_bytes]
        if launches and not slow:
            continue
        original = draft.apply_edits(stale)
        body = footprint(original, draft.module.kernels, {})
        blocks = [each for each in whole_blocks(draft, original, body) if each not in body.loop_steps]
        tiles = {block: tile for block in blocks if (tile := _first_tile(body, block, slow))}
        # Neighbours along the last axis are usually neighbours in memory, so that one is cut last.
        last = {name for shape in body.shapes if len(shape) > 1 for name in names(shape[-1])}
        for block in sorted(tiles, key=last.__contains__):
            with draft.attempt(original) as kernel:
                _split(draft, kernel, block, tiles[block])
                break


def _first_tile(body: Footprint, block: str, launches: list[Launch]) -> int | None:
    """None for a block that is narrow already."""
    tiles = []
    for launch in launches:
        sizes = {name: n for name, n in launch.constants.items() if type(n) is int}
        if (width := sizes.get(block, 0)) > _NARROWEST:
            elements = [math.prod(evaluate(size, sizes) for size in shape) for shape in body.shapes]
            largest = int(max(filter(math.isfinite, elements), default=width))
            tiles.append(max(width // max(splits_for([launch]), largest // _MOST_ELEMENTS), _NARROWEST))
    return max(tiles, default=None) if launches else _NARROWEST


def _split(draft: RewriteDraft, kernel: ast.FunctionDef, block: str, tile: int) -> None:
    require(not calls(kernel, *ATOMICS, "debug_barrier") and not find_all(kernel, ast.While))
    require(not any(calls(each, "load", "store", "program_id", *ATOMICS) for each in draft.module.helpers(kernel)))
    columns = RowValues(draft, kernel, block)
    stores = calls(kernel, "store")
    require(not columns.reductions and any(map(columns.varies, stores)))
    _require_no_race(draft, kernel, columns)
    grid = sole_grid(draft, kernel, [_TILE, _FIRST, "SPLITS"])
    require(block in grid.site.arguments and draft.editor.owns_its_lines(draft.module.statement(grid.site.call)))
    axis, given, setup = free_axis(kernel, grid), grid.site.arguments[block], []
    width = given.id if isinstance(given, ast.Name) else unused_name(block, grid.site.host)
    if not isinstance(given, ast.Name):  # so that the grid follows an edit of it
        setup.append(f"{width} = {ast.unparse(given)}")
        draft.editor.replace(given, width)
    count, lines = f"{width} // {_TILE}", [f"{_FIRST} = tl.program_id({axis}) * {_TILE}"]
    if axis == GRID_AXES:
        require(not calls(kernel, "num_programs"))
        share_first_axis(draft, kernel, axis)
        count = f"{draft.operand(grid.axes[0])} * ({count})"
        lines = [f"SPLITS: tl.constexpr = {block} // {_TILE}", f"{_FIRST} = tl.program_id(0) % SPLITS * {_TILE}"]
    set_axis(draft, grid, axis % GRID_AXES, count, *setup, f"{_TILE} = min({width}, {tile})")
    draft.editor.add_keywords(grid.site.call, {_TILE: _TILE})
    draft.add_parameters(kernel, [f"{_TILE}: tl.constexpr"])
    draft.prepend(kernel, *lines)
    for call in filter(columns.varies, calls(kernel, *MAKERS)):
        draft.editor.replace(call, tile_of(draft, call, draft.editor.text, block, _TILE, _FIRST))
    for store in (each for each in stores if not columns.varies(each)):
        statement = draft.module.parents[store]
        require(isinstance(statement, ast.Expr) and draft.editor.owns_its_lines(statement))
        draft.nest(draft.module.statement(store), f"if {_FIRST} == 0:")


def _require_no_race(draft: RewriteDraft, kernel: ast.FunctionDef, columns: RowValues) -> None:
    """Of a tensor that it writes, a column may read only its own elements."""
    own = {ast.dump(address(each)) for each in calls(kernel, "store") if columns.varies(each)}
    for store, other in shared_tensors(draft, kernel):
        require(columns.varies(store) == columns.varies(other))
        require(called(other) == "store" or ast.dump(address(other)) in own)
