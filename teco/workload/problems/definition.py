"""Reads a definition of SOL-ExecBench or FlashInfer-Bench with its workloads, and writes a solution for it."""

import json
import keyword
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from teco.records import codec
from teco.records.calls import Scalar
from teco.records.errors import InputError
from teco.records.text import one_line
from teco.records.workload import Problem, SuiteTolerance
from teco.source.files import normalised, read_as_saved, require_valid

T = TypeVar("T")

DEFINITION_FILE, ENTRY = "definition.json", "run"


@dataclass(frozen=True)
class GivenAxis:
    type: Literal["const", "var", "expr"]
    value: int | None = None
    expression: str | None = None


@dataclass(frozen=True)
class GivenOperand:
    dtype: str
    shape: tuple[str | int, ...] | None = None  # None for a Python scalar


@dataclass(frozen=True)
class ProblemDefinition:
    name: str
    axes: dict[str, GivenAxis]
    inputs: dict[str, GivenOperand]
    reference: str
    constraints: tuple[str, ...] | None = None
    custom_inputs_entrypoint: str | None = None


@dataclass(frozen=True)
class InputOrigin:
    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: Scalar = None
    path: str = ""
    tensor_key: str = ""


@dataclass(frozen=True)
class GivenTolerance:
    max_atol: float = 1e-2
    max_rtol: float = 1e-2
    required_matched_ratio: float = 0.99
    max_error_cap: float | None = None


@dataclass(frozen=True)
class GivenWorkload:
    axes: dict[str, int]
    inputs: dict[str, InputOrigin] = field(default_factory=dict)
    tolerance: GivenTolerance = GivenTolerance()


@dataclass(frozen=True)
class _TraceLine:
    """FlashInfer-Bench keeps each workload inside a trace."""

    workload: GivenWorkload | None = None


def definition_at(path: Path) -> Path | None:
    """The definition that a folder holds, or that the path names."""
    if path.is_dir():
        return next((each for each in sorted(path.glob("*")) if each.name.lower() == DEFINITION_FILE), None)
    return path if path.suffix.lower() == ".json" else None


def short_name(file: Path) -> str:
    """What a run and its files are named for."""
    return (definition_at(file) or file).resolve().parent.name if _is_in_own_folder(file) else file.stem


def read_definition(file: Path) -> ProblemDefinition:
    definition = _decoded(ProblemDefinition, read_as_saved(file), f"{file} is no problem's definition")
    for name in (*definition.axes, *definition.inputs, definition.custom_inputs_entrypoint or ENTRY):
        if not name.isidentifier() or keyword.iskeyword(name):
            raise InputError(f"{file}: {one_line(name, 60)!r} cannot be a name in Python")
    require_valid(normalised(definition.reference), f"the reference in {file}")
    return definition


def workload_files(file: Path) -> list[Path]:
    """Beside it, or where FlashInfer-Bench keeps those of definitions/KIND/NAME.json."""
    file = file.resolve()
    stems = [file.stem.lower(), *["workload", "workloads"] * _is_in_own_folder(file)]
    beside = [each for each in sorted(file.parent.glob("*")) if each.name.lower() in [f"{s}.jsonl" for s in stems]]
    roots = [folder for folder in file.parents if folder.name == "definitions"]
    traced = (root.with_name("workloads") / file.relative_to(root).with_suffix(".jsonl") for root in roots)
    return beside or [each for each in traced if each.is_file()]


def read_workloads(file: Path) -> list[GivenWorkload]:
    workloads = []
    for each in workload_files(file):
        for number, line in enumerate(normalised(read_as_saved(each)).split("\n"), 1):
            if line.strip():
                failure = f"{each}, line {number}, is no workload"
                workloads.append(_decoded(_TraceLine, line, failure).workload or _decoded(GivenWorkload, line, failure))
    if not workloads:
        name = "workload" if _is_in_own_folder(file) else file.stem
        raise InputError(f"{file} has no workloads: put them beside it in {name}.jsonl, one on each line")
    return workloads


def definition_problem(definition: ProblemDefinition, workloads: list[GivenWorkload]) -> Problem:
    """With the strictest of the workloads' tolerances."""
    given = [each.tolerance for each in workloads]
    tolerance = SuiteTolerance(
        min(each.max_atol for each in given),
        min(each.max_rtol for each in given),
        max(each.required_matched_ratio for each in given),
        min((each.max_error_cap for each in given if each.max_error_cap is not None), default=None),
    )
    return Problem("SOL-ExecBench", definition.name, tolerance)


def solution_file(problem: Problem, module: str, gpu: str) -> bytes:
    solution = {
        "name": f"{problem.name}_teco",
        "definition": problem.name,
        "author": "TECO",
        "description": f"Triton for {gpu}",
        "spec": {
            "languages": ["triton"],
            "language": "triton",  # as FlashInfer-Bench has it
            "target_hardware": ["B200"] * gpu.startswith("b200") + ["LOCAL"],
            "entry_point": f"kernel.py::{ENTRY}",
            "dependencies": ["torch", "triton"],
            "destination_passing_style": False,
        },
        "sources": [{"path": "kernel.py", "content": module}],
    }
    return (json.dumps(solution, indent=2) + "\n").encode()


def _is_in_own_folder(file: Path) -> bool:
    return (definition_at(file) or file).name.lower() == DEFINITION_FILE


def _decoded(kind: type[T], text: str, failure: str) -> T:
    try:
        return codec.loads(kind, text.removeprefix("\ufeff").encode())
    except codec.DecodeError as error:
        raise InputError(f"{failure}: {error}") from None
