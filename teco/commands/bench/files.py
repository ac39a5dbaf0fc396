"""Finds the kernel files, and their specs, under a bench's paths."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from teco.records.errors import InputError
from teco.records.results.bench import BENCH_FILE, BenchEntry
from teco.records.run.journal import JOURNAL_SUFFIX
from teco.source.files import read_as_saved, read_source
from teco.source.outline import Outline
from teco.workload.problems.definition import DEFINITION_FILE, definition_at, workload_files

MOST_FILES = 10_000
_SPEC_ENDING = "_spec.py"
_EMITTED = ("_optimized.py", "_working_copy.py")
_NO_KERNELS_INSIDE = ("__pycache__", "teco-out", "node_modules")
_MAY_HOLD_A_KERNEL = re.compile(r"\btriton\b|^cases\b|^def get_init_inputs\b", re.M)


def find_kernels(paths: Sequence[Path]) -> tuple[list[BenchEntry], list[str]]:
    """The files to optimise, and those in folders that were skipped because they hold no kernel."""
    named: dict[Path, bool] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        for file in _files_under(path) if path.is_dir() else [path]:
            real = Path(os.path.realpath(file))
            named[real] = named.get(real, False) or file == path
            if len(named) > MOST_FILES:
                raise InputError(f"that is more than the limit of {MOST_FILES:,} files; name a smaller folder")
    siblings = {folder: _by_lower_name(folder) for folder in {file.parent for file in named}}
    specs: dict[Path, Path | None] = {}
    skipped = []
    for file, by_name in named.items():
        beside, name = siblings[file.parent], file.name.lower()
        if name == "__init__.py" or (name.endswith(_SPEC_ENDING) and name.removesuffix(_SPEC_ENDING) + ".py" in beside):
            continue
        spec = beside.get(file.stem.lower() + _SPEC_ENDING)
        if by_name or spec or definition_at(file) or _may_hold_a_kernel(file):
            specs[file] = spec
        else:
            skipped.append(str(file))
    if not specs:
        raise InputError(f"no kernel file is in {', '.join(map(str, paths[:3]))}")
    names = _distinct_names(list(specs))
    return [BenchEntry(names[file], str(file), str(spec) if spec else None) for file, spec in specs.items()], skipped


def is_torch_or_problem(file: Path) -> bool:
    """As far as its text shows, for a file whose run has failed."""
    try:
        return bool(definition_at(file)) or (
            not re.search(r"\btriton\b", text := read_source(file)) and Outline(text).may_be_torch()
        )
    except InputError:
        return False


def _files_under(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read the folder {error.filename}: {(error.strerror or '').lower()}")

    for folder, folders, names in os.walk(root, onerror=refuse):
        folders[:] = sorted((name for name in folders if _may_hold_user_code(Path(folder, name))), key=str.casefold)
        holds_a_run = any(name.endswith(JOURNAL_SUFFIX) for name in names)
        # Any Python file beside a definition is somebody's solution.
        if definitions := [path for name in sorted(names) if _is_definition(path := Path(folder, name))]:
            yield from definitions
            continue
        for name in sorted(names, key=lambda name: (name.casefold(), name)):
            emitted = holds_a_run and name.endswith(_EMITTED)
            if name.lower().endswith(".py") and not name.startswith(".") and not emitted:
                yield Path(folder, name)


def _is_definition(file: Path) -> bool:
    return file.name.lower() == DEFINITION_FILE or (
        file.suffix.lower() == ".json" and "definitions" in file.parts and bool(workload_files(file))
    )


def _may_hold_user_code(folder: Path) -> bool:
    marked = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", f".{BENCH_FILE}.lock"))  # noqa: PTH110 - never raises
    return not (folder.name.startswith(".") or folder.name in _NO_KERNELS_INSIDE or marked)


def _by_lower_name(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in sorted(folder.glob("*.[pP][yY]"))}


def _may_hold_a_kernel(file: Path) -> bool:
    try:
        return file.is_file() and bool(_MAY_HOLD_A_KERNEL.search(read_as_saved(file)))
    except InputError:
        return True  # it is then listed as a failure, with this reason


def _distinct_names(files: Sequence[Path]) -> dict[Path, str]:
    names: dict[Path, str] = {}
    depth = 1
    while len(names) < len(files):
        ends = {file: str(Path(*file.parts[-depth - (file.name.lower() == DEFINITION_FILE) :])) for file in files}
        counts = Counter(ends.values())
        names = {file: end for file, end in ends.items() if counts[end] == 1} | names
        depth += 1
    return names
