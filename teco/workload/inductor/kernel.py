import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from teco.source.parsing import parse
from teco.workload.inductor.arithmetic import literal, value_of
from teco.workload.inductor.wrapper import InductorBuffer, InductorLaunch, Wrapper

# Triton's name -> torch's, and the size in bytes.
DTYPES = {
    "fp64": ("float64", 8),
    "fp32": ("float32", 4),
    "fp16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "fp8e4nv": ("float8_e4m3fn", 1),
    "fp8e5": ("float8_e5m2", 1),
    "i1": ("bool", 1),
    "u1": ("bool", 1),
    **{
        f"{letter}{bits}": (f"{word}{bits}", bits // 8)
        for letter, word in (("i", "int"), ("u", "uint"))
        for bits in (8, 16, 32, 64)
    },
}
_UNSUPPORTED_KINDS = {
    "foreach": "it runs several kernels side by side, on a grid of Inductor's own",
    "split_scan": "the size of its workspace follows from its block size",
    "cooperative_reduction": "it needs a cooperative launch",
    "user_autotune": "it is your own kernel, so give TECO the file that defines it",
}
_KINDS = ("pointwise", "reduction", "persistent_reduction", "template")
_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow", "FixedGrid")


@dataclass(frozen=True)
class InductorKernel:
    """One generated kernel: its source, the metadata in its decorator, and its launches."""

    name: str
    source: str
    function: ast.FunctionDef
    helpers: tuple[ast.FunctionDef, ...]  # other Triton functions that it may call
    kind: str
    settings: Mapping[str, Any]  # the decorator's keywords
    launches: tuple[InductorLaunch, ...]
    sizes: Mapping[str, int]

    def meta(self, part: str, key: str) -> Any:
        table = self.settings.get(f"{part}_meta")
        return table.get(key) if isinstance(table, dict) else None

    @property
    def parameters(self) -> list[str]:
        return [item.arg for item in self.function.args.args if not item.annotation]

    @property
    def blocks(self) -> list[str]:
        return [item.arg for item in self.function.args.args if item.annotation]

    @property
    def arguments(self) -> dict[str, InductorBuffer | ast.expr]:
        return dict(zip(self.parameters, self.launches[0].arguments, strict=False)) if self.launches else {}

    @property
    def axes(self) -> list[str]:
        """The prefixes of its iteration axes, outermost first: "y", "x", "r0_"."""
        return [name.removesuffix("numel") for name in self.parameters if re.fullmatch(r"([xyz]|r(\d_)?)numel", name)]

    @property
    def is_matmul(self) -> bool:
        """Inductor's plain or batched template, with one program for each tile of the result."""
        tiles = [self.constant(f"grid_{axis}") for axis in "mn"]
        usual = [f"({axis} + BLOCK_{axis} - 1) // BLOCK_{axis}" for axis in "MN"]
        return self.kind == "template" and tiles == usual and not self.constant("NUM_SMS")

    @property
    def batch(self) -> ast.expr | None:
        """The batch size of a batched matmul, read from its grid."""
        match self.launches[0].grid, self.launches[0].arguments[len(self.parameters) :]:
            case (ast.Call(ast.Attribute(_, "bmm_grid"), [batch, *_]), _) | (_, [_, ast.expr() as batch, _]):
                return batch if literal(batch) != 1 else None
        return None

    @property
    def identity(self) -> str:
        """A key that is equal for the same work on another rank, or in a graph that was compiled again."""
        arguments = [self.number(name) or self.extent(name) for name in self.parameters]
        return repr([self.name, [*map(ast.dump, self.function.body)], [*map(self.type_of, self.parameters)], arguments])

    def type_of(self, parameter: str) -> str:
        """Its Triton type, such as "*fp16". Before torch 2.5, the signature is keyed by position."""
        signature = self.meta("triton", "signature")
        signature = signature if isinstance(signature, dict) else {}
        return str(signature.get(parameter) or signature.get(str(self.parameters.index(parameter)), ""))

    def dtype_of(self, parameter: str) -> tuple[str, int] | None:
        """A pointer's torch dtype and element size, or None for any other parameter."""
        kind = self.type_of(parameter)
        return DTYPES.get(kind[1:]) if kind.startswith("*") else None

    def hint(self, axis: str) -> int:
        """The axis's size hint: its length at compile time, rounded up to a power of two."""
        hints = self.settings.get("size_hints") or {}
        hint = (dict(zip(self.axes, hints, strict=False)) if isinstance(hints, list) else hints).get(axis)
        return hint if isinstance(hint, int) and hint > 0 else 1

    def number(self, parameter: str) -> int | None:
        value = self.arguments.get(parameter)
        return value_of(value, self.sizes) if isinstance(value, ast.expr) else None

    def extent(self, parameter: str) -> int | None:
        """How many elements of storage a tensor spans, from its first to its last."""
        buffer = self.arguments.get(parameter)
        if not isinstance(buffer, InductorBuffer):
            return None
        shape, strides = ([value_of(item, self.sizes) for item in part] for part in (buffer.shape, buffer.strides))
        if None in shape or None in strides:
            return None
        return 1 + sum(((size or 1) - 1) * (stride or 0) for size, stride in zip(shape, strides, strict=True))

    def constants(self) -> dict[str, ast.Assign | ast.AnnAssign]:
        """The statements at the top level of its body that first give each name a value."""
        found: dict[str, ast.Assign | ast.AnnAssign] = {}
        for statement in self.function.body:
            match statement:
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    found.setdefault(name, statement)
        return found

    def constant(self, name: str) -> Any:
        statement = self.constants().get(name)
        return literal(statement.value) if statement else None

    def refusal(self) -> str | None:
        """Why it cannot run without Inductor's runtime, or None if it can."""
        if self.kind not in _KINDS:
            return _UNSUPPORTED_KINDS.get(self.kind, f"its kind, {self.kind}, is not known")
        if (grid := self.meta("inductor", "grid_type") or _GRIDS[0]) not in _GRIDS:
            return f"its grid, {grid}, is not supported"
        if not self.launches or len(self.arguments) < len(self.parameters):
            return "the code holds no plain launch of it"
        if self.kind == "template" and not self.is_matmul and len(self.launches[0].arguments) == len(self.parameters):
            return "only the torch that made this template can compute its grid"
        if unknown := [name for name in self.blocks if name not in [f"{axis.upper()}BLOCK" for axis in self.axes]]:
            return f"it takes {unknown[0]}, whose value only Inductor knows"
        for name in self.parameters:
            if not self.dtype_of(name) and not re.fullmatch(r"[iu]\d+|fp\d+|constexpr|", self.type_of(name)):
                return f"{name} is a {self.type_of(name)}, which is not supported"
        return None


def read_kernel(name: str, wrapper: Wrapper) -> InductorKernel | None:
    source = wrapper.sources[name]
    functions = [node for node in parse(source).body if isinstance(node, ast.FunctionDef) and node.decorator_list]
    for function in functions:
        match function.decorator_list[0]:
            case ast.Call(ast.Attribute(ast.Name("triton_heuristics"), kind), _, keywords):
                settings = {str(item.arg): literal(item.value) for item in keywords}
                helpers = tuple(other for other in functions if other is not function)
                launches = tuple(wrapper.launches.get(name, ()))
                return InductorKernel(name, source, function, helpers, kind, settings, launches, wrapper.sizes)
    return None
