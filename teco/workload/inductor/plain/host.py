"""Rewrites the host code of one graph: allocations, views, library calls and launches."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from teco.records.errors import InputError
from teco.records.jobs.lowering import LoweredGraph
from teco.source.parsing import parse
from teco.source.renaming import Namespace
from teco.workload.inductor.arithmetic import names_in, substituted, value_of
from teco.workload.inductor.kernel import read_kernel
from teco.workload.inductor.plain.helpers import HelperLibrary
from teco.workload.inductor.plain.kernels import plain_kernel
from teco.workload.inductor.plain.tidying import expression, rewritten, stored_in, with_subtractions
from teco.workload.inductor.wrapper import flattened, read_wrapper

_BOILERPLATE = re.compile(r"args\.clear|torch\.cuda\.set_device|assert_\w+\(|stream\d+ = |\(?arg\d+_\d+,.* = args$")
_KIND_WORDS = {"pointwise": "pointwise", "reduction": "reduce", "persistent_reduction": "reduce"}
_PRIMES = (101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157)


@dataclass(frozen=True)
class PlainGraph:
    kernels: tuple[str, ...]  # each with its launcher
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    left_to_torch: tuple[str, ...]  # the operators for which Inductor wrote no kernel


@dataclass(frozen=True)
class HostWriter:
    """`variables` is the namespace of the function that gets the lines, and `namespace` that of its module."""

    namespace: Namespace
    variables: Namespace
    helpers: HelperLibrary
    own_matmul: bool  # or else products stay library calls

    def write(self, graph: LoweredGraph, sizes: Mapping[str, str], tensors: Sequence[str]) -> PlainGraph:
        """`sizes` has a variable for each symbol, and `tensors` an expression for each tensor that the graph takes."""
        wrapper = read_wrapper(graph.code)
        *body, outputs = _without_other_names(_statements_of_call(graph.code))
        names = {
            f"arg{at}_1": code for at, code in enumerate([*(sizes[size.symbol] for size in graph.sizes), *tensors])
        }
        returned = [name for name in sorted(stored_in(*body)) if name in names_in(outputs)]
        for name in (name for each in body for name in sorted(stored_in(each)) if name not in {*names, *sizes}):
            names[name] = self.variables.fresh(
                "out" if name in returned else "buffer" if name.startswith("buf") else "size"
            )
        values = {name: expression(code) for name, code in (names | dict(sizes)).items()}
        kernels, launchers, lines, left = [], dict[str, str](), [], list[str]()

        def plain(node: ast.expr) -> ast.expr:
            return self._plain_call(node, tensors[0], left) if isinstance(node, ast.Call) else with_subtractions(node)

        for statement in (substituted(each, values) for each in _without_idle_lines(body)):
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "run"), arguments) as launch):
                    if name not in launchers:
                        kernel = read_kernel(name, wrapper)
                        if kernel is None or (refusal := kernel.refusal()):
                            raise InputError(f"Inductor's kernel {name} cannot run by itself: {kernel and refusal}")
                        given = {
                            p: word
                            for p, each in zip(kernel.parameters, arguments, strict=True)
                            if (word := _word(each))
                        }
                        stem = "scan" if "associative_scan" in kernel.source else _KIND_WORDS[kernel.kind]
                        written = plain_kernel(kernel, stem, given, self.helpers, self.namespace)
                        kernels.append(written.source)
                        launchers[name] = written.launcher
                    launch.func, launch.keywords = ast.Name(launchers[name], ast.Load()), []
            lines.append(ast.unparse(rewritten(statement, plain)))
        assert isinstance(outputs, ast.Return) and isinstance(outputs.value, ast.Tuple)
        results = (ast.unparse(rewritten(substituted(each, values), plain)) for each in outputs.value.elts)
        return PlainGraph(tuple(kernels), tuple(lines), tuple(results), tuple(dict.fromkeys(left)))

    def _plain_call(self, call: ast.Call, first: str, left: list[str]) -> ast.expr:
        code: Callable[[ast.AST], str] = ast.unparse
        function, keywords = code(call.func), {item.arg: item.value for item in call.keywords}
        match function, call.args:
            case "empty_strided_cuda", [shape, strides, dtype]:
                layout = (
                    f"empty({code(shape)}"
                    if _is_contiguous(shape, strides)
                    else f"empty_strided({code(shape)}, {code(strides)}"
                )
                return expression(f"torch.{layout}, dtype={code(dtype)}, device={first}.device)")
            case "reinterpret_tensor", [base, shape, strides, *rest]:
                offset = "".join(
                    f", {code(base)}.storage_offset() + ({code(each)})" for each in rest if code(each) != "0"
                )
                return expression(f"{code(base)}.as_strided({code(shape)}, {code(strides)}{offset})")
            case (
                ("extern_kernels.mm" | "extern_kernels.bmm" | "extern_kernels.addmm" | "extern_kernels.baddbmm"),
                [*bias, a, b],
            ):
                keywords = {name: value for name, value in keywords.items() if code(value) != "1"}
                call.keywords = [ast.keyword(name, value) for name, value in keywords.items()]
                if self.own_matmul and keywords.keys() == {"out"}:
                    return ast.Call(expression(self.helpers.name_of("matmul")), [a, b, keywords["out"], *bias], [])
        if function.startswith(("extern_kernels.", "torch.ops.", "aten.")):
            left.append("aten." + re.sub(r"^(extern_kernels|(torch\.ops\.)?aten)\.|\.\w+$", "", function))
            function = re.sub(r"^aten\.", "torch.ops.aten.", function.replace("extern_kernels.", "torch."))
            call.func = expression("torch.convolution" if "aten.convolution.default" in function else function)
        return call


def _statements_of_call(code: str) -> list[ast.stmt]:
    """The last is its `return`."""
    call = next(node for node in ast.walk(parse(code)) if isinstance(node, ast.FunctionDef) and node.name == "call")
    statements = [each for each in flattened(call.body) if not isinstance(each, ast.With)]
    return [each for each in statements if not _BOILERPLATE.match(ast.unparse(each))]


def _without_other_names(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """A launch's sizes go into its line, and a buffer keeps its first name."""
    values: dict[str, ast.expr] = {}
    kept, still_needed = [], set[str]()
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name.endswith("numel"):
                values[name] = value
            case ast.Assign([ast.Name(name)], ast.Name(other) as value) if other.startswith("buf"):
                values[name] = values.get(other, value)
                still_needed |= {name, other}
            case ast.Delete([ast.Name(name)]) if name in still_needed:
                pass
            case _:
                kept.append(substituted(statement, values))
    return kept


def _without_idle_lines(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """A buffer is deleted only if that frees memory for a later one. Sizes are bound by the caller."""
    for at, statement in enumerate(body):
        code = ast.unparse(statement)
        allocates_later = any(name.startswith("buf") for name in stored_in(*body[at:]))
        if not re.match(r"s\d+ = |del arg" if allocates_later else r"s\d+ = |del ", code):
            yield statement


def _word(argument: ast.expr) -> str | None:
    """What to call a kernel's parameter that is passed this."""
    if isinstance(argument, ast.Name | ast.Attribute):
        return "_".join(re.findall(r"[^\W_]\w*", ast.unparse(argument).removeprefix("self.").replace("._modules", "")))
    return None


def _is_contiguous(shape: ast.expr, strides: ast.expr) -> bool:
    """At two points, since the two may be written differently. The stride of an axis of size 1 says nothing."""
    assert isinstance(shape, ast.Tuple) and isinstance(strides, ast.Tuple)
    for scale in (1, 7):
        known = {
            name: scale * _PRIMES[at % len(_PRIMES)] + at for at, name in enumerate(sorted(names_in(shape, strides)))
        }
        dense = 1
        for size, stride in zip(shape.elts[::-1], strides.elts[::-1], strict=True):
            if (length := value_of(size, known)) is None or (length != 1 and value_of(stride, known) != dense):
                return False
            dense *= length
    return True
