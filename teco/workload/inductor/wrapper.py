"""Reads the host code in Inductor's output: which kernels it defines, and what it launches them with."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from teco.source.parsing import parse
from teco.workload.inductor.arithmetic import is_symbol, substituted, value_of


@dataclass(frozen=True)
class InductorBuffer:
    shape: tuple[ast.expr, ...]
    strides: tuple[ast.expr, ...]
    offset: int = 0


@dataclass(frozen=True)
class InductorLaunch:
    arguments: tuple[InductorBuffer | ast.expr, ...]  # expressions are over the dynamic sizes alone
    grid: ast.expr | None  # up to torch 2.6


@dataclass
class Wrapper:
    sources: dict[str, str] = field(default_factory=dict)  # of the kernels
    launches: dict[str, list[InductorLaunch]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # the dynamic ones, as they were when it was compiled


def read_wrapper(text: str) -> Wrapper:
    """Raises SyntaxError for a text that is cut short."""
    statements = list(flattened(parse(text).body))
    reader = _WrapperReader()
    # Twice, as graph partitions and the example inputs stand apart from the code that uses them.
    for _ in range(2):
        reader.wrapper.launches.clear()
        for statement in statements:
            reader.read(statement)
    return reader.wrapper


def flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield statement
        for part in ("body", "orelse"):
            yield from flattened(getattr(statement, part, []))


class _WrapperReader:
    def __init__(self) -> None:
        self.wrapper = Wrapper()
        self._buffers: dict[str, InductorBuffer] = {}
        self._examples: dict[str, InductorBuffer] = {}  # for inputs with no assert_size_stride; their sizes are static
        self._numbers: dict[str, ast.expr] = {}

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(function, [_, ast.Constant(str() as source), *_])) if (
                ast.unparse(function) == "async_compile.triton"
            ):
                self.wrapper.sources[name] = source
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("rand_strided"), [shape, strides, *_])):
                if example := self._layout(shape, strides):
                    self._examples[name] = example
            case ast.Assign([ast.Name(name)], value):
                self._assign(name, value)
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), shape, strides, *_])):
                if name not in self._buffers and (buffer := self._layout(shape, strides)):
                    self._buffers[name] = buffer
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "run"), arguments, keywords)):
                grid = next((self._number(item.value) for item in keywords if item.arg == "grid"), None)
                values = tuple(self._buffer(item) or self._number(item) for item in arguments)
                self.wrapper.launches.setdefault(name, []).append(InductorLaunch(values, grid))

    def _assign(self, name: str, value: ast.expr) -> None:
        if buffer := self._buffer(value):
            self._buffers[name] = buffer
        elif is_symbol(name):
            if (size := value_of(self._number(value), self.wrapper.sizes)) is not None:
                self.wrapper.sizes[name] = size
        elif value_of(number := self._number(value), self.wrapper.sizes) is not None or name.endswith("numel"):
            self._numbers[name] = number

    def _buffer(self, node: ast.expr) -> InductorBuffer | None:
        match node:
            case ast.Name(name):
                return self._buffers.get(name) or self._examples.get(name)
            case ast.Call(ast.Name("reinterpret_tensor"), [base, shape, strides, *rest]):
                start = value_of(rest[0], {}) if rest else 0
                return self._layout(shape, strides, (start or 0) + getattr(self._buffer(base), "offset", 0))
            case ast.Call(ast.Name("alloc_from_pool"), [_, _, _, shape, strides]):
                return self._layout(shape, strides)
            case ast.Call(ast.Name(name), [shape, strides, *_]) if name.startswith("empty_strided"):
                return self._layout(shape, strides)
            case ast.Call(ast.Name(name), [inner]) if "misaligned" in name:
                return self._buffer(inner)
        return None

    def _layout(self, shape: ast.expr, strides: ast.expr, offset: int = 0) -> InductorBuffer | None:
        match shape, strides:
            case ast.Tuple(sizes), ast.Tuple(steps) if len(sizes) == len(steps):
                return InductorBuffer(tuple(map(self._number, sizes)), tuple(map(self._number, steps)), offset)
        return None

    def _number(self, node: ast.expr) -> ast.expr:
        return substituted(node, self._numbers)
