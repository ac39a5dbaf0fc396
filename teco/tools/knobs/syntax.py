"""Small questions about syntax trees. Nothing here runs the code that it reads."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

_Node = TypeVar("_Node", bound=ast.AST)
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: lambda a, b: np.mod(np.floor(a), b),  # a mean program id need not be whole
    ast.Pow: np.float_power,
    ast.LShift: lambda a, b: a * np.exp2(b),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "cdiv": lambda a, b: np.ceil(np.true_divide(a, b)),
    "min": np.minimum,
    "minimum": np.minimum,
    "max": np.maximum,
    "maximum": np.maximum,
}


def find_all(node: ast.AST, kind: type[_Node]) -> list[_Node]:
    return [inner for inner in ast.walk(node) if isinstance(inner, kind)]


def is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def called(node: ast.AST | None) -> str:
    """The last word of what a call calls: "load" for `tl.load(...)`. Empty for anything else."""
    return last_word(node.func) if isinstance(node, ast.Call) else ""


def last_word(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def calls(node: ast.AST, *words: str) -> list[ast.Call]:
    """In the order of the source."""
    found = [call for call in find_all(node, ast.Call) if called(call) in words]
    return sorted(found, key=lambda call: (call.lineno, call.col_offset))


def argument(call: ast.Call, position: int | None, keyword: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        known = not any(isinstance(value, ast.Starred) for value in call.args[: position + 1])
        if known:
            return call.args[position]
    return next((item.value for item in call.keywords if item.arg == keyword), None)


def parameters(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """Names in order, with their defaults."""
    positional = function.args.posonlyargs + function.args.args
    defaults = [None] * (len(positional) - len(function.args.defaults)) + function.args.defaults
    pairs = zip(positional + function.args.kwonlyargs, defaults + function.args.kw_defaults, strict=True)
    return {parameter.arg: default for parameter, default in pairs}


def bind(function: ast.FunctionDef, call: ast.Call) -> dict[str, ast.expr]:
    """The arguments that the call spells out, by parameter."""
    bound = {item.arg: item.value for item in call.keywords if item.arg}
    for name, value in zip(parameters(function), call.args, strict=False):
        if isinstance(value, ast.Starred):
            break
        bound[name] = value
    return bound


def reads(node: ast.AST) -> list[ast.Name]:
    return [name for name in find_all(node, ast.Name) if isinstance(name.ctx, ast.Load)]


def mentioned(node: ast.AST) -> str:
    """The variable that this very node reads. `meta["BLOCK"]` and `self.BLOCK` read BLOCK."""
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[ast.Constant(value=str(name)), *_]):
            return name
        case ast.Attribute(attr=name) if name.isupper():
            return name
    return ""


def names(node: ast.AST) -> set[str]:
    return set(map(mentioned, ast.walk(node))) - {""}


def stored(node: ast.AST) -> list[str]:
    """The variables that it assigns, once for each assignment."""
    return [name.id for name in find_all(node, ast.Name) if isinstance(name.ctx, ast.Store)]


def assignments(statement: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Pairs of target and value. A tuple is split when its value is written as one too."""
    if isinstance(statement, ast.AnnAssign) and statement.value:
        yield statement.target, statement.value
    elif isinstance(statement, ast.Assign):
        for target in statement.targets:
            value = statement.value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                yield from zip(target.elts, value.elts, strict=True)
            else:
                yield target, value


def division(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Dividend and divisor of `a // b`, `a / b` or `cdiv(a, b)`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Div):
        return node.left, node.right
    if isinstance(node, ast.Call) and "div" in called(node) and len(node.args) == 2:
        return node.args[0], node.args[1]
    return None


def divisions(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    return [parts for item in ast.walk(node) if (parts := division(item))]


def evaluate(node: ast.expr | None, values: Mapping[str, Any]) -> Any:
    """Plain arithmetic, in floats or arrays of them. Whatever is unknown makes the result NaN."""
    with np.errstate(all="ignore"):
        return _evaluate(node, values)


def _evaluate(node: ast.expr | None, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int(number)) if abs(number) < 2**63:
            return float(number)
        case ast.Name(id=name):
            return values.get(name, np.nan)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, values)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return _BINARY[type(op)](_evaluate(left, values), _evaluate(right, values))
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            difference = _evaluate(left, values) - _evaluate(right, values)
            return _COMPARISONS[type(comparison)](difference, 0) + 0 * difference
        case ast.Call(args=[first, second]) if called(node) in _FUNCTIONS:
            return _FUNCTIONS[called(node)](_evaluate(first, values), _evaluate(second, values))
    return np.nan


def constant(node: ast.expr | None) -> int | None:
    """The value of an expression of integer literals, such as `4 * 1024`."""
    value = evaluate(node, {})
    return int(value) if np.isfinite(value) and value == int(value) else None
