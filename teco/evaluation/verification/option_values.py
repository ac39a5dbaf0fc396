"""The values of a number argument that send the code another way, such as 1.0 for `if temperature != 1.0`."""

import ast
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from teco.records.calls import Argument, Call
from teco.source.parsing import parse
from teco.source.statements import Function

_MOST_VALUES = 6  # of one argument
_LARGEST_INTEGER = 256  # it may count the trips of a loop


def other_values(source: str, call: Call, sizes: Collection[str]) -> Iterator[Argument]:
    """The call's number arguments, each at the values that the source tests for. Sizes must agree, so they stay."""
    tensors = call.tensors().values()
    axes = {size for meta in tensors for size in meta.shape if size > 1}
    has_indices = any(meta.dtype in ("int32", "int64") for meta in tensors)
    for item in call.arguments:
        value = item.value
        if item.kind != "scalar" or isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if item.path in sizes or (isinstance(value, int) and value in axes):
            continue
        may_bound_them = has_indices and isinstance(value, int) and value > 0  # as `max_length` does
        others = telling_values(source, item.path, value)
        yield from (replace(item, value=other) for other in others if other > value or not may_bound_them)


@functools.lru_cache(maxsize=256, typed=True)
def telling_values(source: str, path: str, value: float) -> tuple[float, ...]:
    """Each constant that it is compared with, and for an ordering a value on the side that `value` is not on."""
    tree = parse(source)
    names = _other_names(tree, re.findall(r"\w+", path)[-1])
    found: list[float] = []
    for subject, constant, is_ordering in _comparisons(tree):
        if _name_of(subject) in names and math.isfinite(constant):
            step = 1 if isinstance(value, int) else abs(constant) / 2 or 0.25
            sides = [constant - step] * (value >= constant) + [constant + step] * (value <= constant)
            found += [constant, *(sides if is_ordering else ())]
    if isinstance(value, float):
        found = list(map(float, found))
    else:
        found = [each if each % 1 else int(each) for each in found if abs(each) <= _LARGEST_INTEGER]
    return tuple(each for each in dict.fromkeys(found) if each != value)[:_MOST_VALUES]


def _comparisons(tree: ast.Module) -> Iterator[tuple[ast.expr, float, bool]]:
    """What is compared, with which number, and whether by an ordering. A test of truth compares with 0."""
    constants = {
        _name_of(target): number
        for statement in tree.body
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
        for number in _numbers(statement.value, {})
        for target in _targets(statement)
    }
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, operators, others):
                for operator, pair in zip(operators, itertools.pairwise([left, *others]), strict=True):
                    is_ordering = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
                    for subject, other in itertools.permutations(pair):
                        yield from ((subject, number, is_ordering) for number in _numbers(other, constants))
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.UnaryOp(ast.Not(), test):
                yield test, 0, False
            case ast.Match(subject, cases):
                listed = (
                    each.value for case in cases for each in ast.walk(case.pattern) if isinstance(each, ast.MatchValue)
                )
                yield from ((subject, number, False) for each in listed for number in _numbers(each, constants))
            case ast.BoolOp(_, tests):
                yield from ((test, 0, False) for test in tests)
            case ast.Call(function, [test]) if _name_of(function) == "bool":
                yield test, 0, False
            case ast.Call(function, [subject, other, *_]) if _name_of(function) == "isclose":
                yield from ((subject, number, False) for number in _numbers(other, constants))


def _numbers(node: ast.expr, constants: dict[str | None, float]) -> list[float]:
    match node:
        case ast.Constant(int() | float() as number):
            return [number]
        case ast.UnaryOp(ast.USub(), operand):
            return [-number for number in _numbers(operand, constants)]
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return [number for item in items for number in _numbers(item, constants)]
        case ast.Call(function, [inner]) if _name_of(function) == "constexpr":
            return _numbers(inner, constants)
        case ast.Name(name) if name in constants:
            return [constants[name]]
    return []


def _other_names(tree: ast.Module, name: str) -> set[str | None]:
    """All that the value may be called after assignments and calls. Scopes are ignored, which only adds checks."""
    parameters: dict[str | None, list[list[str]]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Function):
            own = [each.arg for each in (*node.args.posonlyargs, *node.args.args) if each.arg not in ("self", "ctx")]
            parameters.setdefault("apply" if node.name == "forward" else node.name, []).append(own)
    passed: list[tuple[ast.expr, str | None]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            passed += [(node.value, _name_of(target)) for target in _targets(node)]
        elif isinstance(node, ast.Call):
            passed += [(keyword.value, keyword.arg) for keyword in node.keywords]
            callee = node.func.value if isinstance(node.func, ast.Subscript) else node.func  # a launch has a grid
            for own in parameters.get(_name_of(callee), ()):
                passed += zip(node.args, own, strict=False)
    names: set[str | None] = {name}
    while new := {to for given, to in passed if to and _name_of(given) in names} - names:
        names |= new
    return names


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _name_of(node: ast.expr) -> str | None:
    """Of a variable, an attribute or a key, as in the `args["p"]` of a heuristic."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str() as name)):
            return name
        case ast.Call(ast.Name("float" | "int" | "abs"), [inner]):
            return _name_of(inner)
    return None
