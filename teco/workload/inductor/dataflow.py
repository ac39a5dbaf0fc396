"""Dataflow analysis of an Inductor kernel's body. It relies on nearly every name being assigned once."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from teco.source.parsing import parse
from teco.workload.inductor.arithmetic import names_in, value_of

_ASSERTED = re.compile(r"index out of bounds: (?:0 <= )?(.+) < ([^<]+)")
_NEED_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "sqrt_rn", "rsqrt")
_MAKE_POSITIVE = ("exp", "exp2", "abs", "sigmoid", "welford", "welford_reduce", "online_softmax_combine")


@dataclass(frozen=True)
class PointerAccess:
    pointer: str
    index: ast.expr
    operation: str  # "load", "store", "atomic_add", ...


class KernelBody:
    """An Inductor kernel's loads, stores and assignments, which show what its arguments must hold."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._nodes = list(ast.walk(function))
        self.accesses = [access for node in self._nodes if (access := _access(node))]
        self._values: dict[str, list[ast.expr]] = {}
        self._limits: dict[str, ast.expr] = {}  # of the indices that were loaded, from Inductor's own assertions
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                for name in names_in(*node.targets):
                    self._values.setdefault(name, []).append(node.value)
            elif isinstance(node, ast.Constant) and (asserted := _ASSERTED.fullmatch(str(node.value))):
                with contextlib.suppress(SyntaxError):
                    match parse(f"({asserted[1]}), ({asserted[2]})").body:
                        case [ast.Expr(ast.Tuple([index, limit]))]:
                            self._limits |= {name: limit for name in names_in(index) if name.startswith("tmp")}

    def is_masked(self, axis: str) -> bool:
        """Inductor leaves the mask out where every block that it might choose divides the axis."""
        mask = f"{axis}mask"
        used = any(isinstance(n, ast.Name) and n.id == mask and isinstance(n.ctx, ast.Load) for n in self._nodes)
        return used and any(isinstance(value, ast.Compare) for value in self._values.get(mask, ()))

    def limits_of(self, pointer: str) -> list[ast.expr]:
        """What the values of an index tensor must stay below."""
        return [limit for name, limit in self._limits.items() if pointer in self._loaded_by(ast.Name(name))]

    def addressed_by(self, pointer: str) -> set[str]:
        """The operations whose addresses depend on the tensor's values."""
        return {access.operation for access in self.accesses if pointer in self._loaded_by(access.index)}

    def must_be_positive(self) -> set[str]:
        """The tensors that flow into a logarithm, a root or a divisor with no abs, exp or square on the way."""
        operands = [n.args[0] for n in self._nodes if isinstance(n, ast.Call) and _called(n) in _NEED_POSITIVE]
        operands += [node.right for node in self._nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)]
        return {pointer for operand in operands for pointer in self._loaded_by(operand, _loses_sign)}

    def divisors(self, name: str) -> set[int]:
        """The constants that split an index into the dimensions that it runs over."""
        divisions = (n for n in self._nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv | ast.Mod))
        return {value for n in divisions if name in names_in(n.left) and (value := value_of(n.right, {}))}

    def reach(self, pointer: str, highest: Mapping[str, int]) -> int | None:
        """The largest index into a tensor, given the largest of each axis's index. None if it is not known."""
        indices = [access.index for access in self.accesses if access.pointer == pointer]
        uses = sum(isinstance(node, ast.Name) and node.id == pointer for node in self._nodes)
        try:
            return max(self._range(index, highest)[1] for index in indices) if uses == len(indices) else None
        except (ValueError, ZeroDivisionError, RecursionError):
            return None

    def _range(self, node: ast.expr, highest: Mapping[str, int]) -> tuple[int, int]:
        if (value := value_of(node, {})) is not None:
            return value, value
        match node:
            case ast.Name(name) if name in highest:
                return 0, highest[name]
            case ast.Name(name) if name in self._limits and (limit := value_of(self._limits[name], {})):
                return 0, limit - 1
            case ast.Name(name) if len(set(map(ast.dump, self._values.get(name, ())))) == 1:
                return self._range(self._values[name][0], highest)
            case ast.Call(ast.Attribute(_, "broadcast_to"), [inner, _]):
                return self._range(inner, highest)
            case ast.BinOp(left, ast.Mod(), right):
                (low, high), limit = self._range(left, highest), self._range(right, highest)[1] - 1
                return 0, min(high, limit) if low >= 0 else limit
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as op, right):
                ends = [(a, b) for a in self._range(left, highest) for b in self._range(right, highest)]
                corners = [value_of(ast.BinOp(ast.Constant(a), op, ast.Constant(b)), {}) or 0 for a, b in ends]
                return min(corners), max(corners)
        raise ValueError

    def _loaded_by(self, start: ast.AST, stops: Callable[[ast.AST], bool] = lambda node: False) -> Iterator[str]:
        """The tensors whose values flow into an expression."""
        waiting, seen = [start], set()
        while waiting:
            node = waiting.pop()
            if access := _access(node):
                yield access.pointer
            elif isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                waiting += self._values.get(node.id, ())
            elif not stops(node):
                waiting += ast.iter_child_nodes(node)


def _access(node: ast.AST) -> PointerAccess | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("tl"), operation), [ast.BinOp(ast.Name(pointer), ast.Add(), index), *_]):
            if operation.startswith(("load", "store", "atomic")):
                return PointerAccess(pointer, index, operation)
    return None


def _called(node: ast.AST) -> str:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def _loses_sign(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return ast.dump(node.left) == ast.dump(node.right)
    return _called(node) in _MAKE_POSITIVE
