"""Reads the grid of a launch, however it is written, and changes one of its axes."""

import ast
from dataclasses import dataclass

from teco.source.parsing import parse
from teco.tools.knobs.footprint import Footprint
from teco.tools.knobs.module import KernelModule, LaunchSite, constexprs
from teco.tools.knobs.syntax import find_all, last_word, names, reads
from teco.tools.rewrites.draft import RewriteDraft


@dataclass(frozen=True)
class LaunchGrid:
    """The expressions that count the programs of one launch."""

    site: LaunchSite
    axes: tuple[ast.expr, ...]
    meta: str  # the parameter of a grid that is a function
    literal: ast.Tuple | ast.List


def grid_of(module: KernelModule, site: LaunchSite) -> LaunchGrid | None:
    """None unless the launch could spell the axes out itself, with the same result."""
    value: ast.AST = module.resolved(site.grid)
    if isinstance(value, ast.Name):
        namesakes = [node for node in find_all(site.host, ast.FunctionDef) if node.name == value.id]
        value = namesakes[0] if len(namesakes) == 1 else value
    meta = ""
    match value:
        case ast.Lambda(ast.arguments(args=[ast.arg(meta)]), body):
            value = body
        case ast.FunctionDef(args=ast.arguments(args=[ast.arg(meta)]), body=[ast.Return(value=ast.expr() as body)]):
            value = body
    if not isinstance(value, ast.Tuple | ast.List) or not value.elts or find_all(value, ast.Starred):
        return None
    grid = LaunchGrid(site, tuple(value.elts), meta, value)
    return grid if meta or not names(value) & _assigned_since(grid) else None


def whole_blocks(draft: RewriteDraft, kernel: ast.FunctionDef, body: Footprint) -> list[str]:
    """The block sizes that the grid does not follow."""
    site = draft.sites(kernel)[0]
    dividing = draft.module.grid_divisors(site)
    dividing |= {name for name, value in site.arguments.items() if last_word(value) in dividing}
    return [each for each in constexprs(kernel) if each in body.block_sizes - dividing]


def set_axis(draft: RewriteDraft, grid: LaunchGrid, axis: int, count: str, *setup: str) -> None:
    """`axis` may be one past the last. `setup` holds the statements that the new count needs."""
    module, editor, site = draft.module, draft.editor, grid.site
    axes = [editor.text(each) for each in grid.axes]
    axes[axis : axis + 1] = [count]
    text = f"({', '.join(axes)}{',' * (len(axes) == 1)})"
    needs_later_values = bool(names(parse("\n".join(setup))) & _assigned_since(grid))
    in_place = _serves_one_launch(module, grid) and not (needs_later_values and not grid.meta)
    first = grid.literal if in_place and not needs_later_values else site.call
    around = (node for node in module.ancestors(first) if isinstance(node, ast.stmt))
    draft.insert_before(next(node for node in around if module.scope(node) is site.host), *setup)
    if not in_place:
        editor.replace(site.grid, f"lambda {grid.meta}: {text}" if grid.meta else text)
    elif axis < len(grid.axes):
        editor.replace(grid.axes[axis], count)
    else:
        editor.replace(grid.literal, text)


def _assigned_since(grid: LaunchGrid) -> set[str]:
    """Between the grid and its launch."""
    variables = [name for name in find_all(grid.site.host, ast.Name) if isinstance(name.ctx, ast.Store)]
    return {name.id for name in variables if grid.literal.lineno < name.lineno < grid.site.call.lineno}


def _serves_one_launch(module: KernelModule, grid: LaunchGrid) -> bool:
    name = grid.site.grid
    if not isinstance(name, ast.Name):
        return True
    value = module.definition(name)
    others = [other for other in reads(grid.site.host) if other.id == name.id and other is not name]
    return not isinstance(value, ast.Name) and all(module.definition(other) not in (value, None) for other in others)
