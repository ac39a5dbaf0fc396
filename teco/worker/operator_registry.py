"""Gives each load of a file its own torch.library operators.

torch allows one definition of a name in a process, but a job loads a file many times, and may load two versions of it.
So what a load defines goes into a namespace of its own, and `torch.ops` leads to the operators of the active load.
Modules that are imported in the ordinary way register as they always do.
"""

import functools
import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._library import custom_ops
from torch.library import Library

_ATTRIBUTE = "__teco_operators__"
_WRAPPED = "teco_wrapped"
_TRITON_OPS = "torch._library.triton"
_BODY_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")  # a GPU prefers the first
_numbers = itertools.count(1)


class Operators:
    """The torch.library operators that one load of a file has registered, by the file's "library::name"."""

    def __init__(self) -> None:
        self.packets: dict[str, Any] = {}
        self.definitions: dict[str, Any] = {}  # what `custom_op` and `triton_op` returned
        self.functions: dict[tuple[str, str], Callable[..., Any]] = {}  # by operator, and dispatch key or method
        self._suffix = f"_load{next(_numbers)}"
        self._libraries: dict[str, Library] = {}

    def activate(self) -> None:
        global _active
        if _active is not self:
            for operator in _active.packets if _active else ():
                vars(getattr(torch.ops, _namespace(operator))).pop(_name(operator), None)
            _active = self
            for operator in self.packets:
                self._publish(operator)

    def name_of(self, value: Any) -> str:
        """The operator's name, if the value is an operator of this load or of an imported copy. Otherwise empty."""
        if isinstance(value, custom_ops.CustomOpDef):
            qualified = value._qualname
        elif isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            qualified = getattr(value, "overloadpacket", value)._qualified_op_name
        else:
            return ""
        return f"{_namespace(qualified).removesuffix(self._suffix)}::{_name(qualified)}"

    def body_of(self, operator: str) -> Any:
        """The function that does the operator's work on a GPU, or None."""
        if operator in self.definitions:
            return decorated_function(self.definitions[operator])
        return next((self.functions[operator, key] for key in _BODY_KEYS if (operator, key) in self.functions), None)

    def private(self, namespace: str) -> str:
        return namespace + self._suffix

    def is_private(self, namespace: str) -> bool:
        return namespace.endswith(self._suffix)

    def library(self, namespace: str) -> Library:
        if namespace not in self._libraries:
            self._libraries[namespace] = Library(self.private(namespace), "FRAGMENT")
        return self._libraries[namespace]

    def add(self, operator: str) -> None:
        self.packets[operator] = getattr(getattr(torch.ops, self.private(_namespace(operator))), _name(operator))
        self._publish(operator)

    def _publish(self, operator: str) -> None:
        setattr(getattr(torch.ops, _namespace(operator)), _name(operator), self.packets[operator])


_active: Operators | None = None
_shared: dict[tuple[str, str], Library] = {}  # registrations for operators that another module defines


def isolate_operators(module: types.ModuleType) -> None:
    """From now on, the operators that the module's code registers go into a namespace of its own."""
    _install_hooks()
    setattr(module, _ATTRIBUTE, Operators())
    operators_of(module).activate()


def operators_of(module: types.ModuleType) -> Operators:
    operators: Operators = getattr(module, _ATTRIBUTE)
    return operators


def decorated_function(definition: Any) -> Any:
    """The function under `custom_op` or `triton_op`."""
    function = definition._init_fn
    if function.__module__ == _TRITON_OPS:  # a wrapper that does not keep the signature
        return function.__closure__[function.__code__.co_freevars.index("fn")].cell_contents
    return function


def is_triton_op(operator: Any) -> bool:
    """Whether it is a `triton_op`. torch.compile traces its function, but only the fake of any other operator."""
    definition = custom_ops.OPDEFS.get(operator._name)
    return definition is not None and definition._init_fn.__module__ == _TRITON_OPS


def is_wrapped(kernel: Any) -> bool:
    """Whether this JIT function has been given to `wrap_triton`."""
    return hasattr(kernel, _WRAPPED)


@functools.cache
def _install_hooks() -> None:
    _hook(Library, "__init__", _open_library)
    _hook(Library, "define", _define)
    for method in ("impl", "_register_fake"):
        _hook(Library, method, functools.partial(_register, method))
    _hook(custom_ops.CustomOpDef, "__init__", _define_custom_op)
    if hasattr(torch.library, "wrap_triton"):  # from torch 2.6
        torch.library.wrap_triton = vars(sys.modules[_TRITON_OPS])["wrap_triton"] = _wrap_triton


def _wrap_triton(kernel: Any, /) -> Any:
    """Replaces torch's, which outside `triton_op` launches through a higher-order op that dispatch modes miss."""
    if not isinstance(kernel, triton.runtime.JITFunction | triton.runtime.Autotuner):
        raise RuntimeError("wrap_triton only works on functions annotated with triton.jit or triton.autotune")
    inner = kernel
    while not isinstance(inner, triton.runtime.JITFunction):
        inner = inner.fn
    setattr(inner, _WRAPPED, True)
    return kernel


def _hook(owner: type, name: str, hook: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        load = _registering_load()
        if "_stacklevel" in kwargs:  # torch looks that far up for the module that registers a fake
            kwargs["_stacklevel"] += 1
        if load is None or load.is_private(getattr(self, "ns", "")):
            return real(self, *args, **kwargs)
        return hook(real, load, self, *args, **kwargs)

    setattr(owner, name, method)


def _registering_load() -> Operators | None:
    """The load whose code is running, unless that is only importing the module that registers."""
    frame: types.FrameType | None = sys._getframe()
    while frame and _ATTRIBUTE not in frame.f_globals and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get(_ATTRIBUTE) if frame else None


def _open_library(real: Any, load: Operators, library: Library, ns: str, kind: str, dispatch_key: str = "") -> None:
    real(library, ns, "FRAGMENT" if kind == "DEF" else kind, dispatch_key)  # a namespace can have only one DEF


def _define(real: Any, load: Operators, library: Library, schema: str, *args: Any, **kwargs: Any) -> Any:
    schema = schema.strip().removeprefix(f"{library.ns}::")
    result = real(load.library(library.ns), schema, *args, **kwargs)
    load.add(f"{library.ns}::{re.split(r'[.( ]', schema)[0]}")
    return result


def _define_custom_op(
    real: Any, load: Operators, definition: Any, namespace: str, name: str, *args: Any, **kwargs: Any
) -> None:
    real(definition, load.private(namespace), name, *args, **kwargs)
    operator = f"{namespace}::{name}"
    load.add(operator)
    load.definitions[operator] = custom_ops.OPDEFS[operator] = definition  # for registrations that go by name


def _register(
    method: str, real: Any, load: Operators, library: Library, op_name: Any, fn: Any, *args: Any, **kwargs: Any
) -> None:
    overload = _name(op_name if isinstance(op_name, str) else op_name._name)
    operator, key = f"{library.ns}::{overload}", method
    if method == "impl":
        key = (args[0] if args else kwargs.pop("dispatch_key", "")) or library.dispatch_key
        args = (key,)
    load.functions[operator, key] = fn
    if operator.partition(".")[0] in load.packets:
        real(load.library(library.ns), overload, fn, *args, **kwargs)
    elif (operator, key) not in _shared:

        def of_active_load(*given: Any, **keywords: Any) -> Any:
            if _active is None or (operator, key) not in _active.functions:
                raise NotImplementedError(f"the file does not register {operator} for {key}")
            return _active.functions[operator, key](*given, **keywords)

        real(library, overload, of_active_load, *args, **kwargs)
        _shared[operator, key] = library  # a registration lasts as long as its library


def _namespace(operator: str) -> str:
    return operator.partition("::")[0]


def _name(operator: str) -> str:
    return operator.rpartition("::")[2]
