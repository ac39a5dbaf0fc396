"""Writes the spec of a definition's workloads. No text of theirs enters it but names, numbers and arithmetic."""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from teco.records.errors import InputError
from teco.records.text import one_line
from teco.records.workload import MAX_CASES
from teco.workload.inductor.arithmetic import names_in, value_of
from teco.workload.problems.definition import ENTRY, GivenWorkload, InputOrigin, ProblemDefinition
from teco.workload.recorded.choosing import spread

_MOST_TIMED = 6
_CHECKABLE = 2**19  # elements of the smallest call. Beyond that, constant axes must shrink too
_NARROW = 64  # a constant axis up to this counts heads, and never shrinks
_DTYPE = re.compile(r"b?float(16|32|64)|float8_\w+|u?int(8|16|32|64)|bool")

_SPEC = """\
import torch

target = {entry}
cases = {cases}
checks = {checks}
_GIVEN = {given!r}


def _random(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    bound = 2 if dtype is torch.bool else min(1024, torch.iinfo(dtype).max + 1)
    return torch.randint(-bound if dtype.is_signed else 0, bound, shape, dtype=dtype)


def _saved(shape, path, key):
    from safetensors.torch import load_file

    tensor = load_file(path)[key]
    if tensor.shape != shape:
        raise ValueError(f"{{key}} is saved with the shape {{list(tensor.shape)}}")
    return tensor.to("cuda")


def inputs({parameters}):
{body}
"""


def definition_spec(file: Path, definition: ProblemDefinition, workloads: Sequence[GivenWorkload]) -> str:
    """It times the workloads at the ends of each axis and a few between, and checks the others."""
    derived = _derived_axes(file, definition)
    points = [_axes_of(file, definition, derived, each) for each in workloads]
    free = [name for name, axis in definition.axes.items() if axis.type == "var" and name not in derived]
    smallest = _with_derived(points[0] | dict.fromkeys(free, 3), derived)
    if _elements(definition, smallest) > _CHECKABLE:
        free += [name for name, axis in definition.axes.items() if axis.type == "const" and points[0][name] > _NARROW]
    given = [_given(file, definition, each) for each in workloads]
    distinct = [each for at, each in enumerate(given) if each not in given[:at]]
    extra = [{"given": {"number": distinct.index(each)}} if distinct[1:] else {} for each in given]
    keywords = [{name: point[name] for name in free} | more for point, more in zip(points, extra, strict=True)]
    rows = sorted({keywords.index(each) for each in keywords}, key=lambda at: _elements(definition, points[at]))
    ends = [rows[0], rows[-1], *(max(rows, key=lambda at: points[at][name]) for name in free)]
    timed = sorted(list(dict.fromkeys([*ends, *spread(rows, _MOST_TIMED)]))[: max(_MOST_TIMED, len(set(ends)))])
    body = [f"{name} = {points[0][name]}" for name in definition.axes if name not in (*free, *derived)]
    body += [f"{name} = int({ast.unparse(value)})" for name, value in derived.items()]
    body += ['_given = _GIVEN[given["number"]]' if distinct[1:] else "_given = _GIVEN[0]"]
    return _SPEC.format(
        entry=ENTRY,
        cases=[keywords[at] for at in timed],
        checks=[keywords[at] for at in spread([at for at in rows if at not in timed], MAX_CASES)],
        given=distinct,
        parameters=", ".join([*free, *["given"] * bool(distinct[1:])]),
        body="\n".join(f"    {line}" for line in (*body, *_arguments(file, definition, workloads))),
    )


def _derived_axes(file: Path, definition: ProblemDefinition) -> dict[str, ast.expr]:
    """Also those that a constraint such as `len_indptr == batch_size + 1` ties to others. Sources come first."""
    waiting = {}
    for name, axis in definition.axes.items():
        if axis.type == "expr":
            if (value := _arithmetic(axis.expression or "", definition)) is None:
                raise InputError(f"{file}: the axis {name} is no arithmetic on other axes")
            waiting[name] = value
    for constraint in definition.constraints or ():
        name, _, rest = (part.strip() for part in constraint.partition("=="))
        value = _arithmetic(rest, definition)
        is_free = name in definition.axes and definition.axes[name].type == "var" and name not in waiting
        if is_free and value and names_in(value).isdisjoint((name, *waiting)):
            waiting[name] = value
    derived: dict[str, ast.expr] = {}
    while ready := [name for name, value in waiting.items() if names_in(value).isdisjoint(waiting)]:
        derived |= {name: waiting.pop(name) for name in ready}
    if waiting:
        raise InputError(f"{file}: the axis {min(waiting)} depends on itself")
    return derived


def _arithmetic(text: str, definition: ProblemDefinition) -> ast.expr | None:
    try:
        value = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return None
    nodes = [node for node in ast.walk(value) if isinstance(node, ast.expr)]
    is_plain = all(
        isinstance(node, ast.BinOp | ast.UnaryOp | ast.Name) or value_of(node, {}) is not None for node in nodes
    )
    return value if is_plain and names_in(value) <= definition.axes.keys() else None


def _with_derived(axes: Mapping[str, int], derived: Mapping[str, ast.expr]) -> dict[str, int]:
    known = dict(axes)
    for name, value in derived.items():
        known[name] = value_of(ast.Call(ast.Name("math.trunc"), [value], []), known) or 0
    return known


def _axes_of(
    file: Path, definition: ProblemDefinition, derived: Mapping[str, ast.expr], workload: GivenWorkload
) -> dict[str, int]:
    known = {
        name: workload.axes.get(name) if axis.type == "var" else axis.value for name, axis in definition.axes.items()
    }
    if missing := [name for name, value in known.items() if value is None and name not in derived]:
        raise InputError(f"{file}: a workload has no value for the axis {missing[0]}")
    return _with_derived({name: value for name, value in known.items() if value is not None}, derived)


def _elements(definition: ProblemDefinition, axes: Mapping[str, int]) -> int:
    shapes = (operand.shape or () for operand in definition.inputs.values())
    return sum(
        math.prod(axes.get(str(size), int(size) if str(size).isdecimal() else 1) for size in shape) for shape in shapes
    )


def _given(file: Path, definition: ProblemDefinition, workload: GivenWorkload) -> dict[str, object]:
    """Its scalars, and where its saved tensors are."""
    given: dict[str, object] = {}
    for name, operand in definition.inputs.items():
        origin = workload.inputs.get(name, InputOrigin())
        if origin.type == "safetensors":
            given[name] = (str(_saved_file(file, origin.path)), origin.tensor_key)
        elif origin.type == "scalar":
            if not isinstance(origin.value, int | float) or not math.isfinite(origin.value):
                raise InputError(f"{file}: a workload gives the scalar {name} no finite number")
            given[name] = origin.value
        elif operand.shape is None and origin.type == "random":
            given[name] = 0.5 if "float" in operand.dtype else 1
    return given


def _saved_file(file: Path, path: str) -> Path:
    """The suites give it from the root of a dataset, which may be any folder above."""
    parts = Path(path).parts
    places = (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in file.resolve().parents)
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise InputError(f"{file}: a workload reads {one_line(path, 200)}, which is in no folder above the definition")


def _arguments(file: Path, definition: ProblemDefinition, workloads: Sequence[GivenWorkload]) -> Iterator[str]:
    kinds = {name: {each.inputs.get(name, InputOrigin()).type for each in workloads} for name in definition.inputs}
    if any("custom" in each for each in kinds.values()):
        if not definition.custom_inputs_entrypoint:
            raise InputError(f"{file}: a workload has custom inputs, but there is no custom_inputs_entrypoint")
        axes = ", ".join(f"{name}={name}" for name in definition.axes)
        yield f'_custom = {definition.custom_inputs_entrypoint}(dict({axes}) | _given, torch.device("cuda"))'
    yield "return ("
    for name, operand in definition.inputs.items():
        if unknown := [
            size for size in operand.shape or () if size not in definition.axes and not str(size).isdecimal()
        ]:
            raise InputError(f"{file}: the shape of {name} has {one_line(str(unknown[0]), 60)!r}, which is no axis")
        if not _DTYPE.fullmatch(operand.dtype):
            raise InputError(f"{file}: {name} is of the dtype {one_line(operand.dtype, 60)}, which TECO cannot check")
        shape = f"({''.join(f'{size}, ' for size in operand.shape or ())})"
        random, saved = f"_random({shape}, torch.{operand.dtype})", f"_saved({shape}, *_given[{name!r}])"
        if "custom" in kinds[name]:
            yield f"    _custom[{name!r}],"
        elif operand.shape is None or "scalar" in kinds[name]:
            yield f"    _given[{name!r}],"
        else:
            yield (
                f"    {saved} if {name!r} in _given else {random},"
                if "safetensors" in kinds[name]
                else f"    {random},"
            )
    yield ")"
