"""Finds the target in a loaded file, and describes it."""

import ast
import functools
import inspect
import itertools
import sys
import textwrap
import types
from dataclasses import dataclass
from typing import Any

import torch
import triton

from teco.records.errors import InputError
from teco.records.jobs.protocol import Code
from teco.records.workload import Parameter, Target, TargetKind
from teco.worker.inputs.answers import through_own_module
from teco.worker.inputs.arguments import Arguments, definition_of, map_leaves, same, signature_of, walk
from teco.worker.loading import load_module, resolve
from teco.worker.operator_registry import operators_of


@dataclass(frozen=True)
class LoadedTarget:
    """One loaded version of the kernel file, and the target function in it."""

    module: types.ModuleType
    function: Any
    target: Target

    def adopt(self, arguments: Arguments) -> Arguments:
        """The same call, with this version's classes and functions in each module. Tensors stay the same objects.

        The original's constructor has built the module, as it will after a patch.
        """
        if not arguments.args:  # a spec's dict also names the parameters that take no keyword
            named = dict(arguments.kwargs)
            only = [item.name for item in self.target.parameters if item.kind == "positional_only"]
            arguments = Arguments(tuple(map(named.pop, itertools.takewhile(named.__contains__, only))), named)
        if self.target.own_constructor:
            return arguments
        given = (arguments.args, arguments.kwargs)
        if any(isinstance(value, torch.nn.Module) for _, value in walk("", given)):
            arguments = Arguments(*map_leaves(given, self._own_version, self._own_version))
        if self.target.kind == "module":
            first = arguments.args[0] if arguments.args else arguments.kwargs.get(self.target.parameters[0].name)
            name = self.target.root
            if not isinstance(first, getattr(self.module, name)):
                raise InputError(
                    f"for `{self.target.name}`, `inputs` must first return the module, as an instance of {name} or "
                    f"of a subclass that the kernel file defines. It returned {type(first).__name__}"
                )
        return arguments

    def _own_version(self, value: Any) -> Any:
        """This load's version of a class, function or kernel that another load of the file has defined."""
        if not callable(value) or isinstance(value, torch.nn.Module):
            return value
        if isinstance(value, functools.partial):
            return functools.partial(self._own_version(value.func), *value.args, **value.keywords)
        if inspect.ismethod(value) and isinstance(value.__self__, type):  # `Function.apply`
            return getattr(self._own_version(value.__self__), value.__name__)
        named: Any = value
        while isinstance(named, triton.runtime.KernelInterface):
            named = named.fn
        home = sys.modules.get(getattr(named, "__module__", None) or "")
        if getattr(home, "__file__", None) != self.module.__file__:
            return value
        return vars(self.module).get(getattr(named, "__name__", ""), value)

    def activate(self) -> None:
        """Makes `torch.ops` lead to this file's operators, as it does just after loading."""
        operators_of(self.module).activate()


def load_target(code: Code, target: Target) -> LoadedTarget:
    module = load_module(code)
    if target.own_constructor:
        return LoadedTarget(module, through_own_module(resolve(module, target.root), target.parameters), target)
    if target.kind == "operator":
        return LoadedTarget(module, _through_operator(module, target.operator, target.name), target)
    return LoadedTarget(module, resolve(module, target.name), target)


def describe_target(module: types.ModuleType, name: str, operator: str = "") -> Target:
    """The target's record. With `operator`, callers go through `torch.ops`, and `name` is the op's function."""
    operators = operators_of(module)
    if not operator and (named := operators.name_of(resolve(module, name))) in operators.packets:
        operator, name = named, body_name(module, named)
    function = _through_operator(module, operator, name) if operator else resolve(module, name)
    kind: TargetKind = "operator" if operator else "function"
    bodies = [each for each in operators.packets if operators.body_of(each) is function]
    if bodies and getattr(function, "__name__", "") == name:
        kind, operator = "operator_body", bodies[0]
    if _is_method_of_module(module, name):
        kind = "module"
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


def body_name(module: types.ModuleType, operator: str) -> str:
    """The name of the function that the file registers as this operator."""
    operators = operators_of(module)
    body = operators.body_of(operator) if operator in operators.packets else None
    if body is None:
        raise InputError(f"`target` is the operator {operator}, which the kernel file does not define for CUDA")
    name: str = getattr(body, "__name__", "")
    if getattr(body, "__module__", None) != module.__name__ or name not in vars(module):
        raise InputError(f"the function of the operator {operator} must be a top-level `def` of the kernel file")
    return name


def _is_method_of_module(module: types.ModuleType, name: str) -> bool:
    owner, _, method = name.partition(".")
    cls = vars(module).get(owner)
    if not (method and isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        return False
    if cls.__module__ != module.__name__:
        raise InputError(f"`target` is a method of {owner}. Name the file that defines that class")
    return inspect.isfunction(inspect.getattr_static(cls, method))


def _through_operator(module: types.ModuleType, operator: str, name: str) -> Any:
    operators = operators_of(module)
    body = operators.body_of(operator)
    if getattr(body, "__name__", None) != name or operator not in operators.packets:
        raise InputError(f"the module does not register `{name}` as the operator {operator}, which callers use")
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
