"""Parses the `DOMAIN` literal, with which a candidate restricts the calls that it handles.

DOMAIN = {"x.shape[1]": {"multiple_of": 16, "min": 32, "max": 4096}, "x": {"contiguous": True}}
"""

import ast
import re
from typing import Any

from teco.records.domain import DOMAIN_NAME, Domain, SizeRule
from teco.records.errors import InputError
from teco.source.parsing import parse

_SIZE_KEYS = {"multiple_of", "min", "max"}
_LAYOUT_KEYS = {"contiguous", "aligned"}
# Keys end up in generated guards, so they may only be paths, never arbitrary expressions.
_PATH = re.compile(r"[^\W\d]\w*(\[(\d+|'\w+')\])*(\.shape\[\d+\])?")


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
    for path, rule in rules.items():
        _validate(path, rule)
    return Domain(
        sizes=tuple(SizeRule(path, **rule) for path, rule in rules.items() if _SIZE_KEYS & rule.keys()),
        contiguous=tuple(path for path, rule in rules.items() if rule.get("contiguous")),
        aligned=tuple(path for path, rule in rules.items() if rule.get("aligned")),
    )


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
