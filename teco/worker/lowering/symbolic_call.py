"""A call's arguments as fake CUDA tensors, with a symbol for each size that varies."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from teco.records.jobs.lowering import SizeSymbol, VaryingSize
from teco.worker.inputs.arguments import Arguments, bind, describe_call, named_values, tensors_in
from teco.worker.inputs.nn_modules import copy_of


class SymbolicCall:
    """What a graph takes: `integers` and then `tensors`."""

    def __init__(self, function: Any, arguments: Arguments, varying: Sequence[VaryingSize]) -> None:
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self._function, self._arguments = function, arguments
        values = named_values(function, arguments)
        sizes = describe_call(values).sizes()
        self._sizes: dict[str, Any] = {}  # by key
        self._symbols: dict[str, SizeSymbol] = {}
        self._created: dict[str, Any] = {}  # by symbol
        self._derived: dict[Any, Any] = {}  # by the expression that each stands for
        self._given: list[str] = []  # what is assumed from the start
        for size in varying:
            key, step = size.keys[0], size.multiple_of
            if (value := sizes[key]) % step or value < 2 * step:
                self._given.append(f"{key} == {value}")
            elif step == 1:
                self._sizes |= dict.fromkeys(size.keys, self._new_symbol(size.name, key, value))
            else:  # or else every address would divide it and multiply it again
                self._given.append(f"{key} % {step} == 0")
                symbol = self._new_symbol(f"{size.name}_by_{step}", f"({key} // {step})", value // step)
                self._sizes |= dict.fromkeys(size.keys, step * symbol)
        self.integers = {key: size for key, size in self._sizes.items() if key in values}
        self.tensors = {path: self._fake(path, tensor) for path, tensor in tensors_in(values).items()}

    def call(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """With these in the place of its integers and tensors, and with some options changed."""
        given = dict(zip([*self.integers, *self.tensors], inputs, strict=True)) | dict(options)
        bound = bind(self._function, self._arguments)
        bound.apply_defaults()
        bound.arguments.update({name: _replaced(name, value, given) for name, value in bound.arguments.items()})
        return self._function(*bound.args, **bound.kwargs)

    def as_one_symbol(self, length: Any) -> Any:
        """For a convolution's `height - 2`, which would otherwise be multiplied out in every address."""
        if isinstance(length, int) or not length.node.expr.has(sympy.Add, FloorDiv) or length.node.hint < 2:
            return length
        if (expression := length.node.expr) not in self._derived:
            self._derived[expression] = self._new_symbol("length", f"({self._in_code(expression)})", length.node.hint)
        return self._derived[expression]

    def free_symbols(self) -> dict[SizeSymbol, Any]:
        """Those that tracing has not found equal to a number, or to others."""
        return {self._symbols[name]: size for name, size in self._created.items() if str(size.node.expr) == name}

    def assumptions(self) -> list[str]:
        """All that tracing and Inductor have assumed about the sizes and strides."""
        env = self.mode.shape_env
        facts = [sympy.Eq(symbol, env.replace(symbol), evaluate=False) for symbol in env.replacements]
        asserted = [each for every in env.deferred_runtime_asserts.values() for each in every]
        facts += [env.replace(each.expr) for each in (*env.guards, *asserted)]
        lengths = [f"{self._in_code(expression)} > 0" for expression in self._derived]
        return [*self._given, *lengths, *(self._in_code(fact) for fact in facts if fact.free_symbols)]

    def _in_code(self, expression: Any) -> str:
        """Over the target's arguments."""
        keys = {name: each.key for name, each in self._symbols.items()}

        class Printer(PythonPrinter):  # type: ignore[misc]
            def _print_Symbol(self, symbol: Any) -> str:
                return keys[str(symbol)]

        return str(Printer().doprint(sympy.sympify(expression)))

    def _new_symbol(self, name: str, key: str, value: int) -> Any:
        env = self.mode.shape_env
        symbol = env.create_symbol(value, ConstantSource(f"size{len(self._symbols)}"), DimDynamic.DYNAMIC)
        self._symbols[str(symbol)] = SizeSymbol(str(symbol), name, key)
        self._created[str(symbol)] = env.create_symintnode(symbol, hint=value)
        return self._created[str(symbol)]

    def _fake(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        shape = [self._sizes.get(f"{path}.shape[{axis}]", size) for axis, size in enumerate(tensor.shape)]
        strides: list[Any] = [0] * tensor.dim()
        dense, number = 1, 1  # the stride that would leave no gap, as an expression and in this call
        by_stride = sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis))
        for axis in reversed(range(tensor.dim())) if tensor.is_contiguous() else by_stride:
            if (stride := number if tensor.is_contiguous() else tensor.stride(axis)) == 0:
                self._given += [f"{path}.stride({axis}) == 0"] * (not tensor.is_contiguous())
                continue
            key = f"{path}.stride({axis})"
            if stride != number:
                dense = self._new_symbol(f"{path}_stride_{axis}", key, stride)
            elif not tensor.is_contiguous():
                self._given.append(f"{key} == {self._in_code(dense if isinstance(dense, int) else dense.node.expr)}")
            strides[axis], dense, number = dense, dense * shape[axis], stride * tensor.shape[axis]
        with self.mode:
            fake = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="cuda:0")
        return fake.requires_grad_(tensor.requires_grad)


def _replaced(path: str, value: Any, given: Mapping[str, Any]) -> Any:
    """A copy with what is given, by the paths that `walk` makes."""
    if path in given:
        return given[path]
    if isinstance(value, torch.nn.Module):
        module = copy_of(value, lambda item: item)
        for name, item in vars(value).items():
            if name in ("_parameters", "_buffers", "_modules") and all(key.isidentifier() for key in item):
                vars(module)[name] = {key: _replaced(f"{path}.{key}", each, given) for key, each in item.items()}
            elif any(key.startswith(f"{path}.{name}") for key in given):
                vars(module)[name] = _replaced(f"{path}.{name}", item, given)
        return module
    if isinstance(value, dict):
        return {key: _replaced(f"{path}[{key!r}]", item, given) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_replaced(f"{path}[{index}]", item, given) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items) if isinstance(value, tuple) else items
    if any(key.startswith(f"{path}.") for key in given):
        holder = copy.copy(value)
        for name in (key.removeprefix(f"{path}.") for key in given if key.startswith(f"{path}.")):
            first = re.split(r"\W", name)[0]
            object.__setattr__(holder, first, _replaced(f"{path}.{first}", getattr(value, first), given))
        return holder
    return value
