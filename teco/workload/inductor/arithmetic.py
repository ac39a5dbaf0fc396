"""Evaluates the size expressions and literals in Inductor's output code."""

import ast
import copy
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

NodeT = TypeVar("NodeT", bound=ast.AST)

_SYMBOL = re.compile(r"[su]\d+")
_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base**exponent if abs(exponent) < 64 and abs(base) < 2**64 else math.inf,
    ast.LShift: lambda value, bits: value << bits if bits < 64 else math.inf,
    ast.USub: operator.neg,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    "max": max,
    "min": min,
    "float": float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def is_symbol(name: str) -> bool:
    """Whether the name is a dynamic size, such as s0. Those named u0, u1, ... depend on data."""
    return bool(_SYMBOL.fullmatch(name))


def names_in(*nodes: ast.AST) -> set[str]:
    return {item.id for node in nodes for item in ast.walk(node) if isinstance(item, ast.Name)}


def value_of(node: ast.expr, known: Mapping[str, int]) -> int | None:
    try:
        value = _evaluated(node, known)
    except (LookupError, ArithmeticError, TypeError, ValueError):
        return None
    return value if type(value) is int else None


def substituted(node: NodeT, values: Mapping[str, ast.expr]) -> NodeT:
    class Substitution(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return copy.deepcopy(values.get(name.id, name))

    result: NodeT = Substitution().visit(copy.deepcopy(node))
    return result


def literal(node: ast.expr | None) -> Any:
    """Like ast.literal_eval, but what is no literal comes back as source text: Inductor's metadata holds objects."""
    match node:
        case None:
            return None
        case ast.Constant(value=value):
            return value
        case ast.Dict(keys=keys, values=values):
            return {str(literal(key)): literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [literal(item) for item in items]
    return ast.unparse(node)


def _evaluated(node: ast.expr, known: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.Name(id=name):
            return known[name]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATIONS[type(op)](_evaluated(left, known), _evaluated(right, known))
        case ast.UnaryOp(op, operand):
            return _OPERATIONS[type(op)](_evaluated(operand, known))
        case ast.Call(function, arguments, []):
            return _OPERATIONS[ast.unparse(function)](*(_evaluated(item, known) for item in arguments))
    raise ValueError
