"""Lists the members of an nn.Module among a call's arguments, and copies it with other tensors or another class."""

import inspect
import keyword
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

_TABLES = ("_parameters", "_buffers", "_modules")
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_PLAIN = (type(None), bool, int, float, str, torch.Tensor, torch.dtype)


def members(module: torch.nn.Module, *, outermost: bool) -> Iterator[tuple[str, Any]]:
    """Its parameters, buffers, submodules and options, each under the attribute that reads it."""
    state, read = vars(module), _attributes_read(type(module))
    for table in _TABLES:
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in state[table]):
            yield from state[table].items()
        else:  # the numbered items of a Sequential or a ParameterList
            yield table, state[table]
    if outermost or "training" in read:
        yield "training", module.training
    for name, value in state.items():
        # An object that no guard can recognise keeps every call on the original, so it counts only if it is used.
        matters = _is_plain(value) or (name in read and not _leads_to_a_module(value))
        if matters and name not in _TORCH_ATTRIBUTES and name.isidentifier():
            yield name, value


def copy_of(module: torch.nn.Module, change: Callable[[Any], Any], cls: type | None = None) -> torch.nn.Module:
    """A copy in which each table and attribute has gone through `change`. No constructor runs."""
    copy: torch.nn.Module = object.__new__(cls or type(module))
    for name, value in vars(module).items():
        if inspect.ismethod(value) and value.__self__ is module:
            value = getattr(copy, value.__name__)
        elif name in _TABLES or (name not in _TORCH_ATTRIBUTES and not _leads_to_a_module(value)):
            value = change(value)
        vars(copy)[name] = value
    return copy


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _leads_to_a_module(value: Any) -> bool:
    """Outside `_modules`, an attribute that holds a module is a reference back to itself or to its parent."""
    if isinstance(value, tuple | list | dict):
        return any(map(_leads_to_a_module, value.values() if isinstance(value, dict) else value))
    return isinstance(value.__self__ if inspect.ismethod(value) else value, torch.nn.Module)


def _attributes_read(cls: type) -> frozenset[str]:
    own = (base for base in cls.__mro__ if base not in torch.nn.Module.__mro__)
    methods = (getattr(item, "fget", item) for base in own for name, item in vars(base).items() if name != "__init__")
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return frozenset(name for function in functions for name in _names_in(getattr(function, "__code__", None)))


def _names_in(code: Any) -> Iterator[str]:
    if isinstance(code, types.CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
