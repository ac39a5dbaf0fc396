"""Puts a Lowering into the user's module: the kernels go before the target, whose body then launches them."""

import ast
import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from teco.records.errors import InputError
from teco.records.jobs.lowering import Lowering
from teco.records.workload import Workload
from teco.source.outline import Outline
from teco.source.parsing import first_line, parse
from teco.source.renaming import Namespace
from teco.source.splicing import Edit, span_of, spliced, split_lines
from teco.source.transplanting import with_imports
from teco.workload.inductor.launcher import imports_for
from teco.workload.inductor.plain.helpers import HelperLibrary
from teco.workload.inductor.plain.host import HostWriter, PlainGraph
from teco.workload.inductor.plain.tidying import expression, rewritten, with_subtractions

_FUNCTION = """\
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, sizes, {tensors}):
        ctx.sizes = sizes
        ctx.save_for_backward({tensors})
{forward}

    @staticmethod
    def backward(ctx, {gradients}):
        if torch.is_grad_enabled():
            raise NotImplementedError("these kernels have no second derivative, which create_graph=True asks for")
        sizes = ctx.sizes
        {saved} = ctx.saved_tensors
{backward}
"""


@dataclass(frozen=True)
class PlainModule:
    source: str
    has_kernels: bool
    left_to_torch: tuple[str, ...]


def plain_module(workload: Workload, lowering: Lowering, *, own_matmul: bool) -> PlainModule:
    """With `own_matmul`, matrix products are a Triton kernel too."""
    source = workload.source
    top, target = _definition_of(workload)
    namespace = Namespace([" ".join(Outline(source).global_names()), ast.unparse(target.args)])
    variables = Namespace(["torch triton math min max ctx sizes dict", ast.unparse(target.args), lowering.result])
    writer = HostWriter(namespace, variables, HelperLibrary(namespace), own_matmul)
    symbols = {size for graph in (lowering.forward, lowering.backward) if graph for size in graph.sizes}
    keys = {size.symbol: size.key for size in sorted(symbols, key=lambda size: (len(size.key), size.key))}
    sizes = {
        size.symbol: variables.fresh(size.name) for size in sorted(symbols, key=lambda size: (len(size.key), size.key))
    }
    if not lowering.tensors:
        raise InputError("it takes no tensor, which would say what GPU to run on")
    if lowering.backward:
        body, definitions, graphs = _with_backward(writer, lowering, sizes, [keys[symbol] for symbol in sizes])
    else:
        graph = writer.write(lowering.forward, sizes, lowering.tensors)
        body = [*_on_device(graph, lowering.tensors[0]), f"return {lowering.result.format(*graph.outputs)}"]
        read = set(re.findall(r"\w+", "\n".join(body)))
        body[:0] = [
            f"{name} = {ast.unparse(rewritten(expression(keys[symbol]), with_subtractions))}"
            for symbol, name in sizes.items()
            if name in read
        ]
        definitions, graphs = [], [graph]
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    added = re.sub(r"\n{4,}", "\n\n\n", "\n\n\n".join([writer.helpers.source(), *kernels, *definitions])).strip()
    line = split_lines(source)[target.lineno - 1]
    indent = line[: len(line) - len(line.lstrip())] + ("\t" if re.search(r"^\t", source, re.MULTILINE) else "    ")
    start, place = span_of(target.body[0])[0], (first_line(top), 0)
    opening = "" if start[0] > target.lineno and start[1] == len(indent) else f"\n{indent}"
    edits = [
        Edit(start, span_of(target.body[-1])[1], opening + textwrap.indent("\n".join(body), indent).lstrip()),
        Edit(place, place, f"{added}\n\n\n"),
    ]
    present = {ast.unparse(node) for node in parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)}
    imports = [each for each in ("import torch", *imports_for("\n".join([added, *body]))) if each not in present]
    text = with_imports(spliced(source, edits), imports, place[0] - 1)
    left = tuple(dict.fromkeys(name for graph in graphs for name in graph.left_to_torch))
    return PlainModule(text, "@triton.jit" in added, left)


def _with_backward(
    writer: HostWriter, lowering: Lowering, sizes: dict[str, str], keys: Sequence[str]
) -> tuple[list[str], list[str], list[PlainGraph]]:
    """The target's body, the autograd function that it calls, and the two graphs."""
    assert lowering.backward is not None
    fresh = writer.variables.fresh
    stems = ("_".join(re.findall(r"[^\W_]\w*", path.removeprefix("self."))) for path in lowering.tensors)
    tensors = [path if path.isidentifier() else fresh(stem) for path, stem in zip(lowering.tensors, stems, strict=True)]
    unpacking = [f"{_items(sizes.values())} = sizes"] * bool(sizes)
    forward = writer.write(lowering.forward, sizes, tensors)
    results = [fresh("result") for _ in forward.outputs]
    gradients = [fresh(f"{name}_grad") for name in results]
    wanted = [gradients[at] for at in lowering.differentiable]
    backward = writer.write(lowering.backward, sizes, [*tensors, *wanted])
    constant = [name for at, name in enumerate(results) if at not in lowering.differentiable]
    forward_lines = [*unpacking, *_on_device(forward, tensors[0])]
    forward_lines += [f"{name} = {value}" for name, value in zip(results, forward.outputs, strict=True)]
    forward_lines += [f"ctx.mark_non_differentiable({', '.join(constant)})"] * bool(constant)
    backward_lines = [
        *unpacking,
        *(f"{name} = {name}.contiguous()" for name in wanted),
        *_on_device(backward, tensors[0]),
    ]
    name = writer.namespace.fresh("_Fused")
    function = _FUNCTION.format(
        name=name,
        tensors=", ".join(tensors),
        saved=_items(tensors),
        gradients=", ".join(gradients),
        forward=textwrap.indent("\n".join([*forward_lines, f"return {', '.join(results)}"]), " " * 8),
        backward=textwrap.indent("\n".join([*backward_lines, f"return None, {', '.join(backward.outputs)}"]), " " * 8),
    )
    call = f"{name}.apply(({_items(keys)}), {', '.join(lowering.tensors)})"
    return (
        [f"{', '.join(results)} = {call}", f"return {lowering.result.format(*results)}"],
        [function],
        [forward, backward],
    )


def _items(names: Collection[str]) -> str:
    """Of a tuple. A formatter would give each a line of its own after a last comma."""
    return ", ".join(names) + "," * (len(names) == 1)


def _on_device(graph: PlainGraph, tensor: str) -> list[str]:
    """Triton launches on the current GPU, where torch's operators go by their tensors."""
    return [f"with torch.cuda.device_of({tensor}):", *(f"    {line}" for line in graph.lines)] if graph.lines else []


def _definition_of(workload: Workload) -> tuple[ast.stmt, ast.FunctionDef]:
    """The target's `def`, with the top-level statement that holds it."""
    root, _, method = workload.target.name.partition(".")
    for top in reversed(parse(workload.source).body):
        if isinstance(top, ast.FunctionDef | ast.ClassDef) and top.name == root:
            for node in reversed(top.body) if method else [top]:
                if isinstance(node, ast.FunctionDef) and node.name == (method or root):
                    return top, node
    raise InputError(f"{workload.target.name} is no top-level `def`, nor a method of a top-level class")
