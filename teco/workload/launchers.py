"""Adds a launcher function for a kernel that only a script or a test launches, since a target must be a function."""

import ast
import builtins
import re
from collections.abc import Iterator

from teco.source.outline import Outline
from teco.source.parsing import first_line, parse
from teco.source.splicing import Edit, edited, span_of, split_lines


def with_launchers(text: str) -> str:
    """The text with each kernel's first launch moved into a function. It is unchanged if some function launches one."""
    if text.startswith("\ufeff"):
        return text[0] + with_launchers(text[1:])
    outline, body = Outline(text), parse(text).body
    if outline.entries():
        return text
    kernels = outline.kernels()
    first_launches: dict[str, tuple[ast.stmt, list[ast.stmt], ast.Call]] = {}
    for top in body:
        for earlier, launch in _launches([top], body[: body.index(top)]):
            if isinstance(launch.func, ast.Subscript) and (kernel := ast.unparse(launch.func.value)) in kernels:
                first_launches.setdefault(kernel, (top, earlier, launch))
    definitions = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
    shared = Outline("\n".join(ast.unparse(node) for node in body if isinstance(node, definitions)))
    lines, edits = split_lines(text), []
    newline = "\r\n" if "\r\n" in text else "\n"
    functions: dict[int, list[str]] = {}
    for kernel, (top, earlier, launch) in reversed(first_launches.items()):
        name = f"launch_{kernel.strip('_')}"
        while name in outline.global_names():
            name += "_"
        setup = _setup_statements(launch, earlier)
        free = _free_names([*setup, ast.Expr(launch)])
        header = f"{name}({', '.join(n for n in free if not shared.binds(n) and not hasattr(builtins, n))})"
        code = [f"def {header}:", *(f"    {ast.unparse(node)}" for node in [*setup, launch]), "", "", ""]
        line = first_line(top)
        while line > 1 and lines[line - 2].startswith("#"):
            line -= 1
        functions.setdefault(line, []).append(newline.join(code))
        edits.append(Edit(*span_of(launch), header))
    lines = edited(lines, edits)
    for line, codes in functions.items():
        lines[line - 1] = newline * bool(lines[line - 2].strip()) * 2 + "".join(codes) + lines[line - 1]
    return "".join(lines)


def _launches(block: list[ast.stmt], before: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.Call]]:
    """Each launch that is a statement, with the statements that come before it."""
    for position, node in enumerate(block):
        earlier = [*before, *block[:position]]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield earlier, node.value
        elif not isinstance(node, ast.ClassDef):
            yield from _launches([*getattr(node, "body", ()), *getattr(node, "orelse", ())], earlier)


def _setup_statements(launch: ast.Call, earlier: list[ast.stmt]) -> list[ast.stmt]:
    """The assignments that the function needs for itself: the grid, and constants such as a block size."""
    assert isinstance(launch.func, ast.Subscript)
    latest = {ast.unparse(node.targets[0]): node for node in earlier if isinstance(node, ast.Assign)}
    grid = [node for name, node in latest.items() if name == ast.unparse(launch.func.slice)]
    used = _free_names([*grid, ast.Expr(launch)])
    constants = [latest[name] for name in used if name in latest and re.search(r"BLOCK|^num_(warps|stages)", name)]
    return [*(node for node in constants if isinstance(node.value, ast.Constant)), *grid]


def _free_names(statements: list[ast.stmt]) -> list[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names = sorted((node for node in nodes if isinstance(node, ast.Name)), key=lambda n: (-n.lineno, n.col_offset))
    return list(dict.fromkeys(node.id for node in names if node.id not in bound))
