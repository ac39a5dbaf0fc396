"""Rewrites one of Inductor's kernels with names from the user's code, and writes its launcher."""

import ast
import copy
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from teco.source.renaming import Namespace
from teco.workload.inductor.arithmetic import names_in
from teco.workload.inductor.dataflow import KernelBody
from teco.workload.inductor.kernel import InductorKernel
from teco.workload.inductor.launcher import launch_lines
from teco.workload.inductor.plain.helpers import RUNTIME_MODULES, HelperLibrary
from teco.workload.inductor.plain.tidying import expression, inlined, rewritten, stored_in, with_subtractions

_TEMPORARY = re.compile(r"_?tmp\d+(_\w+)?")
_NAME_FOR_CALL = {"sum": "total", "max_over": "largest", "min_over": "smallest", "where": "chosen", "full": "value"}
_NAME_FOR_OPERATION = {ast.Add: "added", ast.Sub: "difference", ast.Mult: "product", ast.Div: "ratio"}
_HALF = re.compile(r"tl\.full\(\[1?\], 0\.5, [\w.]+\)(\.to\([\w.]+\))?")
_SHORT_ROW = 256
_SCANS = {ast.Add: "cumsum", ast.Mult: "cumprod"}


@dataclass(frozen=True)
class PlainKernel:
    source: str  # the kernel, and a launcher that takes the arguments of Inductor's launch
    launcher: str


def plain_kernel(
    kernel: InductorKernel, name: str, given: Mapping[str, str], helpers: HelperLibrary, namespace: Namespace
) -> PlainKernel:
    """`given` names the parameters that are passed a plain variable. `namespace` is that of the module."""
    function, own = (
        copy.deepcopy(kernel.function),
        Namespace(["tl triton torch grid layers", *_without_temporaries(kernel)]),
    )
    combiners = {each.name: each for each in kernel.helpers}
    rewritten(function, functools.partial(_without_runtime, helpers, combiners))
    function.body = inlined(_without_unpacking(function.body), _is_constant, set(kernel.parameters))
    rewritten(function, functools.partial(_simplified, _scalars(function, kernel)))
    names = {
        old: own.fresh(f"{given.get(old, 'tensor')}_ptr" if kernel.dtype_of(old) else given.get(old, "size"))
        for old in kernel.parameters
        if not old.endswith("numel")
    }
    names |= _names_of_temporaries(function, names, own)
    used = [each for each in kernel.helpers if each.name in names_in(function)]
    names |= {each.name: namespace.fresh("_combine") for each in used}
    # Inductor makes every size 64 bits wide, which slows divisions. Its 32-bit offsets come with a guard.
    is_wide = any(kernel.type_of(each) == "i64" for each in kernel.parameters if each.endswith("numel"))
    wide = [each for each in kernel.parameters if is_wide and kernel.type_of(each) == "i64"]
    passed = [each for each in kernel.parameters if each not in stored_in(function)]
    parameters = [names.get(each, each) + ": tl.int64" * (each in wide) for each in passed]
    parameters += [f"{block}: tl.constexpr" for block in kernel.blocks]
    kernel_name, launcher = namespace.fresh(f"_{name}_kernel"), namespace.fresh(f"_{name}")
    parts = [_definition(names[each.name], ast.unparse(each.args), _plain_combiner(each, helpers), {}) for each in used]
    parts.append(_definition(kernel_name, ", ".join(parameters), function, names))
    lines = launch_lines(
        _with_true_hint(kernel), KernelBody(kernel.function), None, kernel_name, [names.get(p, p) for p in passed]
    )
    header = f"def {launcher}({', '.join(names.get(each, each) for each in kernel.parameters)}):\n"
    return PlainKernel("\n\n".join([*parts, header + "".join(f"    {line}\n" for line in lines)]), launcher)


def _with_true_hint(kernel: InductorKernel) -> InductorKernel:
    """Without a hint for a reduction, Inductor would time several blocks. The addresses show which suit it."""
    loads = [access.index for access in KernelBody(kernel.function).accesses if access.operation == "load"]
    terms = (term for index in loads for term in ast.unparse(index).split(" + "))
    contiguous = {term[0] for term in terms if re.fullmatch(r"[xr][\d_]+", term)}
    length = math.prod(kernel.hint(axis) for axis in kernel.axes if axis.startswith("r"))
    hint = "OUTER" if contiguous == {"x"} else "OUTER_TINY" if length <= _SHORT_ROW else None
    return replace(kernel, settings={**kernel.settings, "reduction_hint": hint}) if hint else kernel


def _without_temporaries(kernel: InductorKernel) -> list[str]:
    return [name for name in names_in(kernel.function) | {*kernel.parameters} if not re.match(r"(in|out)_ptr", name)]


def _definition(name: str, parameters: str, function: ast.FunctionDef, names: Mapping[str, str]) -> str:
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    body = "\n".join(ast.unparse(ast.fix_missing_locations(each)) for each in function.body)
    return f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("\n"))


def _plain_combiner(function: ast.FunctionDef, helpers: HelperLibrary) -> ast.FunctionDef:
    return rewritten(copy.deepcopy(function), functools.partial(_without_runtime, helpers, {}))


def _without_runtime(helpers: HelperLibrary, combiners: Mapping[str, ast.FunctionDef], node: ast.expr) -> ast.expr:
    match node:
        case ast.Attribute(ast.Name(module), name) if module in RUNTIME_MODULES:
            return expression(helpers.in_place_of(module, name))
        case ast.Call(ast.Attribute(_, "pow"), [base, exponent], []) if _HALF.fullmatch(ast.unparse(exponent)):
            return ast.Call(expression("tl.sqrt"), [base], [])
        case ast.Call(ast.Attribute(_, "associative_scan"), [ast.Tuple([value]), axis, ast.Name(name)], []):
            match combiners[name].body:
                case [ast.Assign(_, ast.BinOp(ast.Name(), operation, ast.Name())), ast.Return()] if (
                    type(operation) in _SCANS
                ):
                    return ast.Tuple(
                        [ast.Call(expression(f"tl.{_SCANS[type(operation)]}"), [value, axis], [])], ast.Load()
                    )
    return with_subtractions(node)


def _without_unpacking(block: list[ast.stmt]) -> list[ast.stmt]:
    """`a, = (b,)` is left of a scan."""
    for statement in (node for each in block for node in ast.walk(each)):
        match statement:
            case ast.Assign([ast.Tuple([target])], ast.Tuple([value])):
                statement.targets, statement.value = [target], value
    return block


def _is_constant(value: ast.expr) -> bool:
    """Or another name for a value."""
    return isinstance(value, ast.Name | ast.Constant) or _literal(value) is not None


def _literal(node: ast.expr) -> ast.expr | None:
    """The number in a tensor of one element, if Triton would give the bare number the same type."""
    match node:
        case ast.Call(ast.Attribute(_, "full"), [ast.List(sizes), number, ast.Attribute(_, "float32" | "int32")]):
            is_single = all(ast.unparse(size) == "1" for size in sizes)
            return number if is_single and names_in(number) <= {"float"} else None
    return None


def _scalars(function: ast.FunctionDef, kernel: InductorKernel) -> set[str]:
    """The sizes, and what is computed from those alone."""
    names = {name for name in kernel.parameters if not kernel.dtype_of(name)}
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and names_in(node.value) <= names:
            names |= names_in(*node.targets)
    return names


def _simplified(scalars: set[str], node: ast.expr) -> ast.expr:
    def plain(*operands: ast.expr) -> list[ast.expr]:
        has_tensor = any(_literal(each) is None and not names_in(each) <= scalars | {"float"} for each in operands)
        return [(has_tensor and _literal(each)) or each for each in operands]

    match node:
        case ast.Call(ast.Attribute(value, "to"), [dtype], []) if names_in(value) <= scalars:
            return ast.Call(expression("tl.cast"), [value, dtype], [])  # a size of 1 reaches the kernel as a constant
        case ast.BinOp(ast.Name(total), _, ast.Call(ast.Attribute(_, "broadcast_to"), [value, _])) if total.startswith(
            "_tmp"
        ):
            node.right = value
        case ast.BinOp(left, _, right):
            node.left, node.right = plain(left, right)
        case ast.Compare(left, _, [right]):
            node.left, node.comparators[0] = plain(left, right)
        case ast.Call(ast.Attribute(_, "where"), [_, one, other]):
            node.args[1:] = plain(one, other)
        case ast.Call(ast.Name(name), [one, other]) if re.match("_m(ax|in)imum", name):
            node.args = plain(one, other)
    return node


def _names_of_temporaries(function: ast.FunctionDef, parameters: Mapping[str, str], own: Namespace) -> dict[str, str]:
    """By what each holds: a load is named for its tensor, and any other value for its last operation."""
    names: dict[str, str] = {}
    assignments = sorted((node for node in ast.walk(function) if isinstance(node, ast.Assign)), key=lambda n: n.lineno)
    for node in assignments:
        for name in sorted(stored_in(node) - names.keys()):
            if temporary := _TEMPORARY.fullmatch(name):
                part = temporary[1] or ""  # of an accumulator with several, such as "_mean"
                names[name] = own.fresh(f"running{part}" if part or name[0] == "_" else _stem(node.value, parameters))
    return names


def _stem(value: ast.expr, parameters: Mapping[str, str]) -> str:
    match value:
        case (
            ast.Subscript(inner)
            | ast.Call(ast.Attribute(inner, "to"))
            | ast.Call(ast.Attribute(_, "broadcast_to"), [inner, _])
        ):
            return _stem(inner, parameters)
        case ast.Call(ast.Attribute(_, "load"), [address, *_]):
            pointers = (parameters.get(name, "") for name in sorted(names_in(address)))
            return next((name.removesuffix("_ptr") for name in pointers if name.endswith("_ptr")), "loaded")
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return _NAME_FOR_CALL.get(name.strip("_"), f"{name.strip('_')}_value")
        case ast.BinOp(_, operation) if type(operation) in _NAME_FOR_OPERATION:
            return _NAME_FOR_OPERATION[type(operation)]
        case ast.Compare() | ast.BinOp(_, ast.BitAnd() | ast.BitOr()):
            return "holds"
    return "value"
