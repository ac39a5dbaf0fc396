"""Turns a kernel that handles one row per program into one that handles a block of rows.

The program id becomes a column of row numbers and each block a row, so broadcasting does the rest.
"""

import ast

from teco.records.profile import Launch
from teco.tools.knobs.module import LaunchSite, constexprs
from teco.tools.knobs.syntax import argument, assignments, called, calls, constant, last_word, names, stored
from teco.tools.rewrites.draft import ATOMICS, RewriteDraft, program_ids

_ROWS = "ROWS_PER_PROGRAM"
_NEW_NAMES = (_ROWS, "row_count", "row_numbers", "row_exists")
_TILE_ELEMENTS = 8192  # rows are added only while the tile stays this small
_MANY_ROWS = 1024
_REDUCTIONS = ("sum", "max", "min")
_SHAPE_AWARE = (
    *ATOMICS,
    *("dot", "make_block_ptr", "make_tensor_descriptor", "num_programs", "multiple_of", "max_contiguous"),
    *("argmax", "argmin", "reduce", "xor_sum", "cumsum", "cumprod", "associative_scan", "softmax", "sort", "flip"),
    *("reshape", "view", "ravel", "broadcast_to", "expand_dims", "trans", "permute", "cat", "join", "split"),
    *("interleave", "gather", "histogram"),
)


def stack_rows(draft: RewriteDraft) -> None:
    for kernel, launches in draft.kernels.items():
        block = _row_block(draft, kernel)
        sites = draft.sites(kernel)
        if not block or not draft.can_extend(kernel, *_NEW_NAMES):
            continue
        if all(_grid_counts_rows(draft, site, block) for site in sites) and _has_short_rows(launches, block):
            _edit_kernel(draft, kernel)
            for site in sites:
                _edit_launch(draft, site, block)


def _row_block(draft: RewriteDraft, kernel: ast.FunctionDef) -> str | None:
    """The one block size of a kernel in which all rows take the same path."""
    nodes = [node for statement in kernel.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Subscript | ast.Return | ast.While) for node in nodes):
        return None
    if calls(kernel, *_SHAPE_AWARE, *draft.module.kernels) or not program_ids(kernel, 0):
        return None
    conditions = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
    loops = [node for node in nodes if isinstance(node, ast.For)]
    if any(draft.depends_on(kernel, node, "program_id", "load") for node in conditions + [loop.iter for loop in loops]):
        return None
    if not all(_carries_only_blocks(kernel, loop) for loop in loops) or not all(map(_is_plain, _reductions(kernel))):
        return None
    sizes = {last_word(call.args[-1]) if len(call.args) == 2 else "" for call in calls(kernel, "arange")}
    return sizes.pop() if len(sizes) == 1 and sizes <= set(constexprs(kernel)) else None


def _carries_only_blocks(kernel: ast.FunctionDef, loop: ast.For) -> bool:
    """A variable may not change shape in a loop, as a running total that starts as `0.0` would."""
    before = [pair for statement in kernel.body if statement.lineno < loop.lineno for pair in assignments(statement)]
    first_values = {last_word(target): value for target, value in before}
    return all(called(first_values[name]) in ("zeros", "full") for name in stored(loop) if name in first_values)


def _reductions(kernel: ast.FunctionDef) -> list[ast.Call]:
    return [call for call in calls(kernel, *_REDUCTIONS) if isinstance(call.func, ast.Attribute)]


def _is_plain(reduction: ast.Call) -> bool:
    only_axis = len(reduction.args) in (1, 2) and all(item.arg == "axis" for item in reduction.keywords)
    return only_axis and ast.unparse(reduction.func) == f"tl.{called(reduction)}"


def _grid_counts_rows(draft: RewriteDraft, site: LaunchSite, block: str) -> bool:
    """Where the grid already divides by a block size, a larger block does the same job."""
    grid = draft.module.resolved(site.grid)
    given = site.arguments.get(block)
    if not isinstance(grid, ast.Tuple) or not grid.elts or isinstance(grid.elts[0], ast.Starred):
        return False
    simple = isinstance(given, ast.Name | ast.Attribute | ast.Call) or bool(constant(given))
    free = _ROWS not in names(site.host) and draft.editor.owns_its_lines(draft.module.statement(site.call))
    return simple and free and not draft.module.divisors(site.host, grid.elts[0])


def _has_short_rows(launches: list[Launch], block: str) -> bool:
    sizes = [launch.constants.get(block) for launch in launches if launch.grid[0] >= _MANY_ROWS]
    return not launches or any(isinstance(size, int) and 4 * size <= _TILE_ELEMENTS for size in sizes)


def _edit_kernel(draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
    editor = draft.editor
    draft.add_parameters(kernel, ["row_count", f"{_ROWS}: tl.constexpr"])
    draft.prepend(
        kernel,
        f"row_numbers = tl.program_id(0) * {_ROWS} + tl.arange(0, {_ROWS})[:, None]",
        "row_exists = row_numbers < row_count",
        "row_numbers = tl.minimum(row_numbers, row_count - 1)  # spare rows load the last, store nothing",
    )
    for call in program_ids(kernel, 0):
        editor.replace(call, "row_numbers")
    for call in calls(kernel, "arange"):
        editor.change(call, lambda text: f"{text}[None, :]")
    for call in calls(kernel, "zeros", "full"):
        if isinstance(shape := argument(call, 0, "shape"), ast.Tuple | ast.List):
            editor.replace(shape, f"[{_ROWS}, {editor.text(shape.elts[0]) if shape.elts else 1}]")
    for call in _reductions(kernel):
        if axis := argument(call, 1, "axis"):
            editor.replace(axis, "1")
        editor.add_keywords(call, ({} if axis else {"axis": "1"}) | {"keep_dims": "True"})
    for call in calls(kernel, "store"):
        if not (mask := argument(call, 2, "mask")):
            editor.add_keywords(call, {"mask": "row_exists"})
        elif isinstance(mask, ast.Name):
            editor.replace(mask, f"row_exists & {mask.id}")
        else:
            editor.change(mask, lambda text: f"row_exists & ({text})")


def _edit_launch(draft: RewriteDraft, site: LaunchSite, block: str) -> None:
    editor, statement = draft.editor, draft.module.statement(site.call)
    rows = f"min(max(1, {_TILE_ELEMENTS} // {editor.text(site.arguments[block])}), 4)"
    if length := constant(site.arguments[block]):
        rows = str(min(max(1, _TILE_ELEMENTS // length), 4))  # a plain number, which the tuner may also raise
    editor.insert_above(statement.lineno, f"{editor.indent(statement)}{_ROWS} = {rows}\n")
    if isinstance(site.grid, ast.Tuple):
        count = ast.unparse(site.grid.elts[0])
        editor.replace(site.grid.elts[0], f"triton.cdiv({count}, {_ROWS})")
    else:
        grid = editor.text(site.grid)
        count = f"{grid}[0]"
        editor.replace(site.grid, f"(triton.cdiv({count}, {_ROWS}), *{grid}[1:])")
    editor.add_keywords(site.call, {"row_count": count, _ROWS: _ROWS})
