"""Finds the target in a loaded file, and describes it."""

import ast
import functools
import inspect
import textwrap
import types
from dataclasses import dataclass
from typing import Any

from teco.records.errors import InputError
from teco.records.protocol import Code
from teco.records.workload import Parameter, Target, TargetKind
from teco.worker.loading import load_module, resolve
from teco.worker.registry import operators_of
from teco.worker.signatures import definition_of, same, signature_of


@dataclass(frozen=True)
class LoadedTarget:
    module: types.ModuleType
    function: Any

    def activate(self) -> None:
        """Makes `torch.ops` lead to this file's operators, as it does just after loading."""
        operators_of(self.module).activate()


def load_target(code: Code, target: Target) -> LoadedTarget:
    module = load_module(code)
    if target.kind == "operator":
        return LoadedTarget(module, _through_operator(module, target.operator))
    return LoadedTarget(module, resolve(module, target.name))


def describe_target(module: types.ModuleType, name: str, operator: str = "") -> Target:
    """With `operator`, callers go through `torch.ops`, and `name` is that of its function."""
    operators = operators_of(module)
    function = _through_operator(module, operator) if operator else resolve(module, name)
    operator = operator or operators.name_of(function)
    kind: TargetKind = "operator" if operator else "function"
    if not operator and (bodies := [each for each in operators.packets if operators.body_of(each) is function]):
        kind, operator = "operator_body", bodies[0]
    defaults = _default_sources(definition_of(function))
    parameters = tuple(
        Parameter(
            item.name,
            item.kind.name.lower(),  # type: ignore[arg-type]
            None if item.default is item.empty else defaults.get(item.name, repr(item.default)),
        )
        for item in signature_of(function).parameters.values()
    )
    aliases = [other for other, value in vars(module).items() if other != name and same(value, function)]
    return Target(name, parameters, tuple(aliases), kind, operator)


def _through_operator(module: types.ModuleType, operator: str) -> Any:
    operators = operators_of(module)
    body = operators.body_of(operator)
    if body is None or operator not in operators.packets:
        raise InputError(f"the module does not register the operator {operator}, which callers use")
    packet = operators.packets[operator]
    return functools.wraps(body)(lambda *args, **kwargs: packet(*args, **kwargs))


def _default_sources(function: Any) -> dict[str, str]:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return {}
    if not isinstance(node, ast.FunctionDef):
        return {}
    positional = zip(reversed(node.args.posonlyargs + node.args.args), reversed(node.args.defaults), strict=False)
    keyword = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    return {name.arg: ast.unparse(default) for name, default in [*positional, *keyword] if default is not None}
