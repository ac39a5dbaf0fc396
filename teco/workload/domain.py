"""Parses the `DOMAIN` literal, with which a candidate restricts the calls that it handles.

DOMAIN = {"x.shape[1]": {"multiple_of": 16, "min": 32, "max": 4096}, "x": {"contiguous": True}, "if": ["eps > 0"]}
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from teco.records.domain import DOMAIN_NAME, TESTS_KEY, Domain, DomainTest, SizeRule
from teco.records.errors import InputError
from teco.records.text import one_line
from teco.source.parsing import parse

_SIZE_KEYS = {"multiple_of", "min", "max"}
_LAYOUT_KEYS = {"contiguous", "aligned"}
# Keys end up in generated guards, so they may only be paths, never arbitrary expressions.
_PATH = re.compile(r"[^\W\d]\w*(\[(\d+|'\w+')\]|\.(?!__)[^\W\d]\w*)*")
_STRIDE = re.compile(rf"{_PATH.pattern}\.stride\(\d+\)")
_DIVISIONS = ast.FloorDiv | ast.Mod
_LONGEST_TEST = 4000


def read_domain(source: str) -> Domain:
    """The declared domain, or the one that admits everything."""
    declaration = _declaration(source)
    if declaration is None:
        return Domain()
    try:
        rules = ast.literal_eval(declaration)
    except (ValueError, TypeError) as error:
        raise InputError(f"{DOMAIN_NAME} must be a plain literal, with no names or calls") from error
    if not isinstance(rules, dict):
        raise InputError(f"{DOMAIN_NAME} must be a dict from sizes and tensors to their rules")
    tests = rules.pop(TESTS_KEY, [])
    if not isinstance(tests, list | tuple) or not all(isinstance(test, str) for test in tests):
        raise InputError(f"{DOMAIN_NAME}[{TESTS_KEY!r}] must be a list of strings, such as 'x.shape[0] == y.shape[0]'")
    for path, rule in rules.items():
        _validate(path, rule)
    return Domain(
        sizes=tuple(SizeRule(path, **rule) for path, rule in rules.items() if _SIZE_KEYS & rule.keys()),
        contiguous=tuple(path for path, rule in rules.items() if rule.get("contiguous")),
        aligned=tuple(path for path, rule in rules.items() if rule.get("aligned")),
        tests=tuple(map(domain_test, tests)),
    )


def domain_source(domain: Domain) -> str:
    """The statement that declares it."""
    rules: dict[str, Any] = {path: {} for path in (*domain.contiguous, *domain.aligned)}
    for path, rule in rules.items():
        rule |= {key: True for key in sorted(_LAYOUT_KEYS) if path in getattr(domain, key)}
    for size in domain.sizes:
        usual = asdict(SizeRule(size.size))
        rules[size.size] = {key: value for key, value in asdict(size).items() if value != usual[key]} or {"min": 1}
    tests = {TESTS_KEY: [test.code for test in domain.tests]} if domain.tests else {}
    return f"{DOMAIN_NAME} = {rules | tests!r}\n"


def domain_test(text: str) -> DomainTest:
    """Its code can be joined to others with `and`, and never divides by zero."""
    try:
        tree = ast.parse(text.strip() if len(text) <= _LONGEST_TEST else "", mode="eval").body
        reads = tuple(dict.fromkeys(_values_read(tree)))
    except (SyntaxError, ValueError, RecursionError):
        raise InputError(
            f"{DOMAIN_NAME}[{TESTS_KEY!r}] holds {one_line(text, 80)!r}. A test has up to {_LONGEST_TEST} characters: "
            "arguments, their shape[i], stride(i), ndim and dtype, literals, comparisons, + - * // %, min, max, "
            "and, or, not"
        ) from None
    divisions = [node for node in ast.walk(tree) if isinstance(node, ast.BinOp) and isinstance(node.op, _DIVISIONS)]
    divisors = [node.right for node in reversed(divisions) if not _is_nonzero(node.right)]
    safe = ast.BoolOp(ast.And(), [*(ast.Compare(each, [ast.NotEq()], [ast.Constant(0)]) for each in divisors), tree])
    return DomainTest(ast.unparse(safe), reads)


def _is_nonzero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and bool(node.value)


def _is_path(node: ast.expr) -> bool:
    code = ast.unparse(node)
    return not isinstance(node, ast.Constant) and bool(_PATH.fullmatch(code) or _STRIDE.fullmatch(code))


def _values_read(node: ast.expr) -> Iterator[str]:
    """Raises ValueError for any code but arithmetic."""
    parts: list[ast.expr]
    match node:
        case ast.Constant(None | int() | float()):
            parts = []
        case ast.Attribute() if re.fullmatch(r"torch(\.[a-z]\w*)+", ast.unparse(node)):
            parts = []
        case ast.Constant(str() as word) if re.fullmatch(r"\w*", word):
            parts = []
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() | ast.Mod(), right):
            parts = [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            parts = [operand]
        case ast.BoolOp(_, values) | ast.Call(ast.Name("min" | "max"), [_, _, *_] as values, []):
            parts = values
        case ast.Compare(left, _, others):
            parts = [left, *others]
        case _ if _is_path(node):
            parts = []
            yield ast.unparse(node)
        case _:
            raise ValueError
    for part in parts:
        yield from _values_read(part)


def _declaration(source: str) -> ast.expr | None:
    for statement in reversed(parse(source).body):
        match statement:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if name == DOMAIN_NAME:
                    return value
    return None


def _validate(path: Any, rule: Any) -> None:
    if not isinstance(path, str) or not _PATH.fullmatch(path):
        raise InputError(f"{DOMAIN_NAME} key {path!r} must name an argument or a size, as 'x' or 'x.shape[1]'")
    if not isinstance(rule, dict) or not (rule.keys() <= _SIZE_KEYS or rule.keys() <= _LAYOUT_KEYS):
        raise InputError(
            f"{DOMAIN_NAME}[{path!r}] must be a dict of multiple_of, min and max, or of contiguous and aligned"
        )
    if any(type(value) is not int or value < 1 for key, value in rule.items() if key in _SIZE_KEYS):
        raise InputError(f"{DOMAIN_NAME}[{path!r}] must hold positive integers")
