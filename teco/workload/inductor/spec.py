"""Writes the spec of a generated kernel. The code gives shapes and dtypes but no values, so those are made up."""

import ast
import math

from teco.workload.inductor.arithmetic import is_symbol, names_in, substituted, value_of
from teco.workload.inductor.dataflow import KernelBody
from teco.workload.inductor.kernel import InductorKernel
from teco.workload.inductor.launcher import TARGET, scalars
from teco.workload.inductor.resizing import Rows
from teco.workload.inductor.wrapper import InductorBuffer
from teco.workload.unfilled import FILL_IN

_SPEC = """\
# Shapes and dtypes are those that torch.compile saw. Values are random, also in outputs, so that a gap shows.
{imports}

target = {target}
cases = [dict({case})]{remark}


def inputs({sizes}):
{pinned}    return dict(
{arguments}    )
"""
_ANY_INTEGER = 100


def dynamic_sizes(kernel: InductorKernel) -> list[str]:
    values = [*kernel.arguments.values(), *scalars(kernel, None).values()]
    parts = ([*value.shape, *value.strides] if isinstance(value, InductorBuffer) else [value] for value in values)
    return sorted({name for nodes in parts for name in names_in(*nodes) if is_symbol(name)})


def spec_file(kernel: InductorKernel, flow: KernelBody, rows: Rows | None, *, resizable: bool) -> str:
    sizes = {name: kernel.sizes.get(name, FILL_IN) for name in dynamic_sizes(kernel)}
    values = {name: _argument(kernel, flow, rows, name) for name in kernel.parameters}
    values |= {name: ast.unparse(value) for name, value in scalars(kernel, rows).items()}
    remark = "  # the sizes at compilation; add the others that you run" if sizes and resizable else ""
    if rows:
        sizes["rows"], values[rows.constant] = rows.count, "rows" if rows.unit == 1 else f"rows * {rows.unit}"
        remark = "  # the graph has only this size; checks run on fewer rows"
    case = sizes if resizable else {}
    arguments = "".join(f"        {name}={value},\n" for name, value in values.items())
    return _SPEC.format(
        imports="import math\n\n" * ("math." in arguments) + "import torch",
        target=TARGET,
        case=", ".join(f"{name}={size}" for name, size in case.items()),
        remark=remark,
        sizes=", ".join(case),
        pinned="".join(f"    {name} = {size}\n" for name, size in sizes.items() if name not in case),
        arguments=arguments,
    )


def _argument(kernel: InductorKernel, flow: KernelBody, rows: Rows | None, name: str) -> str:
    value, dtype = kernel.arguments[name], kernel.dtype_of(name)
    if not isinstance(value, InductorBuffer):
        known = all(is_symbol(part) or part in ("math", "min", "max", "float") for part in names_in(value))
        return ast.unparse(value) if known and dtype is None else FILL_IN
    if dtype is None:  # a tensor without dimensions, passed by its value
        return FILL_IN
    shape = _shape(kernel, value)
    if rows and name in rows.widths:
        shape = ["rows", str(rows.widths[name])][: 1 + (rows.widths[name] > 1)]
    if start := value.offset % (16 // dtype[1]):  # Inductor compiled it for an address that is not aligned
        return f"{_filled(kernel, flow, name, [f'{start} + {_product(shape)}'], dtype[0])}[{start}:]"
    return _filled(kernel, flow, name, shape, dtype[0])


def _shape(kernel: InductorKernel, buffer: InductorBuffer) -> list[str]:
    """The shape of a contiguous tensor that covers the buffer. The kernel has the real strides compiled in."""
    sizes, strides = ([value_of(item, kernel.sizes) or 0 for item in part] for part in (buffer.shape, buffer.strides))
    axes = sorted((axis for axis in range(len(sizes)) if sizes[axis] != 1), key=lambda axis: -strides[axis])
    if all(strides[axis] == math.prod(sizes[inner] for inner in axes[i + 1 :]) for i, axis in enumerate(axes)):
        return [ast.unparse(buffer.shape[axis]) for axis in axes] or ["1"]
    if not names_in(*buffer.shape, *buffer.strides):
        return [str(1 + sum((sizes[axis] - 1) * strides[axis] for axis in axes))]
    steps = (f"({ast.unparse(buffer.shape[axis])} - 1) * ({ast.unparse(buffer.strides[axis])})" for axis in axes)
    return [" + ".join(["1", *steps])]


def _filled(kernel: InductorKernel, flow: KernelBody, name: str, shape: list[str], dtype: str) -> str:
    sizes, typed = ", ".join(shape), f"dtype=torch.{dtype}"
    if name.startswith("ws_ptr"):
        return f"torch.zeros({sizes}, {typed})"
    if dtype == "bool":
        return f"torch.rand({sizes}) < 0.5"
    if "float8" in dtype:
        return f"torch.randn({sizes}).to(torch.{dtype})"
    if "float" in dtype:
        positive = name in flow.must_be_positive()
        return f"(torch.rand({sizes}, {typed}) + 0.5)" if positive else f"torch.randn({sizes}, {typed})"
    numbers = {key: value for key, value in kernel.arguments.items() if isinstance(value, ast.expr)}
    limits = list(dict.fromkeys(ast.unparse(substituted(limit, numbers)) for limit in flow.limits_of(name)))
    uses = flow.addressed_by(name)
    limit = f"min({', '.join(limits)})" if len(limits) > 1 else limits[0] if limits else 1 if uses else _ANY_INTEGER
    if limits and "store" in uses:  # stores through equal indices would be a data race
        count = _product(shape)
        return f"(torch.randperm(max({limit}, {count}), {typed})[:{count}] % ({limit}))"
    return f"torch.randint({limit}, [{sizes}], {typed})"


def _product(shape: list[str]) -> str:
    return " * ".join(size if size.isalnum() else f"({size})" for size in shape)
