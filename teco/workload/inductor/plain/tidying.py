"""Shortens generated code, which gives every value a line of its own and writes `a + (-2)*b` for `a - 2*b`."""

import ast
from collections.abc import Callable, Sequence

from teco.workload.inductor.arithmetic import NodeT, names_in, substituted

_LONGEST_INLINED = 56  # characters


def rewritten(root: NodeT, change: Callable[[ast.expr], ast.expr]) -> NodeT:
    """Changes each expression in place, the innermost first."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            return change(node) if isinstance(node, ast.expr) else node

    result: NodeT = Rewriter().visit(root)  # type: ignore[assignment]
    return result


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def with_subtractions(node: ast.expr) -> ast.expr:
    match node:
        case ast.BinOp(left, ast.Add(), right) if positive := _negated(right):
            return ast.BinOp(left, ast.Sub(), positive)
        case ast.BinOp(left, ast.Add(), right) if positive := _negated(left):
            return ast.BinOp(right, ast.Sub(), positive)
        case ast.Subscript(value, ast.Slice(None, None, None)):
            return value
    return node


def _negated(node: ast.expr) -> ast.expr | None:
    """Of a negative integer, or of a product that starts with one."""
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int()) as number):
            return number
        case ast.BinOp(left, ast.Mult(), right) if factor := _negated(left):
            return right if ast.unparse(factor) == "1" else ast.BinOp(factor, ast.Mult(), right)
    return None


def inlined(block: Sequence[ast.stmt], is_trivial: Callable[[ast.expr], bool], outer: set[str]) -> list[ast.stmt]:
    """Without unused values, and with short ones in the place of their only use. `outer` names outlive the block."""
    kept: list[ast.stmt] = []
    rest = list(block)
    while rest:
        statement = rest.pop(0)
        match statement:
            case ast.For():
                statement.body = inlined(statement.body, is_trivial, outer | stored_in(*kept))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if name not in outer | stored_in(*rest) and _moves_into(rest, name, value, is_trivial(value)):
                    continue
        kept.append(statement)
    has_changed = len(kept) < len(block)  # a value may have lost its last use
    return inlined(kept, is_trivial, outer) if has_changed else kept


def _moves_into(rest: list[ast.stmt], name: str, value: ast.expr, is_trivial: bool) -> bool:
    uses = [
        at for at, each in enumerate(rest) for node in ast.walk(each) if isinstance(node, ast.Name) and node.id == name
    ]
    if not uses:
        return "atomic" not in ast.unparse(value)
    is_loop = isinstance(last := rest[uses[-1]], ast.For)
    if names_in(value) & stored_in(*rest[: uses[-1] + is_loop]):
        return False
    code = ast.unparse(value)
    is_short = len(code) <= _LONGEST_INLINED and not is_loop and "tl.load" not in code and not _is_in_a_load(name, last)
    if not (is_trivial or (name.startswith("tmp") and len(uses) == 1 and is_short)):
        return False
    for at in dict.fromkeys(uses):
        rest[at] = substituted(rest[at], {name: value})
    return True


def _is_in_a_load(name: str, statement: ast.stmt) -> bool:
    """Those lines are the longest already."""
    return "tl.load" in ast.unparse(statement) and name in names_in(statement)


def stored_in(*nodes: ast.AST) -> set[str]:
    found = (item for node in nodes for item in ast.walk(node) if isinstance(item, ast.Name))
    return {item.id for item in found if isinstance(getattr(item, "ctx", None), ast.Store)}
