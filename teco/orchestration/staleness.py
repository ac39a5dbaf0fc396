"""Tells whether what an earlier run found still holds for the files as they are now."""

import ast
import os
import secrets
from pathlib import Path

from teco.evaluation.evaluator import Evaluator
from teco.records.errors import InputError, StaleRunError
from teco.records.run.basis import file_digests
from teco.records.run.journal import (
    Started,
)
from teco.source.parsing import parse
from teco.workload.discovery import spec_beside
from teco.workload.local_files import needed_files
from teco.workload.problems.definition import definition_at, workload_files


def project_files(file: Path, spec: Path | None) -> dict[str, str]:
    if definition := definition_at(file):
        return file_digests([definition, *workload_files(definition)])
    named = [file, spec or spec_beside(file)]
    search_path = [Path(folder).resolve() for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    try:
        return file_digests(needed_files(named, search_path))
    except InputError:  # too many to list, so this basis must equal no other
        return file_digests(named) | {f"an unlisted file ({secrets.token_hex(4)})": ""}


def is_same_code(then: str, now: str) -> bool:
    """Earlier versions of TECO kept the imports that only a file's tests use."""
    before, after = then.split("\n"), now.split("\n")
    imports = [node for node in parse(then).body if isinstance(node, ast.Import | ast.ImportFrom)]
    may_go = {line for node in imports for line in range(node.lineno - 1, node.end_lineno or node.lineno)}
    pairs = enumerate(zip(before, after, strict=False))
    return len(before) == len(after) and all(old == new or (not new and line in may_go) for line, (old, new) in pairs)


def require_same_work(started: Started, evaluator: Evaluator) -> None:
    then, now = started.workload, evaluator.workload
    cases = [[item if then.origin == "spec" else item.call for item in each.cases] for each in (then, now)]
    if not is_same_code(then.source, now.source) or then.target != now.target or cases[0] != cases[1]:
        raise StaleRunError(f"{started.workload.file} or its spec has changed since that run; start a new one")
    if (started.gpu, started.timing) != (evaluator.gpu.name, evaluator.timing):
        raise StaleRunError(f"that run has {started.timing} times for {started.gpu}, and cannot go on with this GPU")
