"""Runs the spec's `tests` command on a copy of the project, with another module in the kernel file's place."""

import ast
import os
import shlex
import shutil
from pathlib import Path
from typing import Literal

from teco.evaluation.runner.confinement import read_setting
from teco.evaluation.runner.pool import WorkerPool
from teco.records.jobs.confinement import SETTING, ConfinedCommand, Confinement, is_secret
from teco.records.packages import install_folder, place_of, project_root
from teco.records.text import one_line
from teco.source.files import read_source, repository_root
from teco.source.parsing import first_line, parse

_MAX_PROJECT_BYTES = 200 * 2**20
_SECONDS = 1800
_LEFT_OUT = {".git", ".venv", "venv", "__pycache__", "node_modules", "teco-out"}


def run_own_tests(
    command: str, file: Path, module: str, pool: WorkerPool
) -> tuple[Literal["pass", "fail", "unchecked"], str]:
    """The status, and why it is not `pass`. Tests that fail without the change say nothing about it."""
    place, installed = place_of(file, module), install_folder(file)
    root = installed or repository_root(file) or project_root(file) or place.root
    copied = root / file.relative_to(root).parts[0] if installed and place.package else root
    confinement = read_setting()
    paths = _paths_to_copy(copied, file, pool.scratch, confinement)
    if paths is None:
        return "unchecked", f"{copied} is over {_MAX_PROJECT_BYTES // 2**20} MB, too large to copy"
    folder = pool.new_folder()
    copy, loaded = folder / "project" / root.name, folder / "loaded"
    replaced = copy / file.relative_to(root)
    # The copy must come before an installed package, or the tests would pass without loading the change.
    search = copy / place.root.relative_to(root) if place.package and place.root.is_relative_to(root) else copy
    script = f'export PYTHONPATH={shlex.quote(str(search))}"${{PYTHONPATH:+:$PYTHONPATH}}"\n{command}'
    # The original is confined too: it shows whether the rules alone fail the tests, and the copy may have been edited.
    confined = ConfinedCommand(("sh", "-c", script), str(folder), confinement, (str(root),))

    def run(source: str) -> tuple[int, str]:
        replaced.unlink()  # it may be a link to the user's own file
        replaced.write_text(source, encoding="utf-8")
        return pool.run_confined(confined, copy, seconds=_SECONDS)

    try:
        for path in paths:
            _copy(path, copy / path.relative_to(root))
        status, output = run(_with_load_marker(module, loaded))
        if status == 0:
            return ("pass", "") if loaded.exists() else ("unchecked", f"they never load the changed {file.name}")
        if run(read_source(file))[0] != 0:
            hint = f"; if it needs the network, a secret or files outside the project, set {SETTING}"
            return "unchecked", "it fails with the original too" + hint * (confinement.mode == "enforce")
        return "fail", one_line(output[-300:], 300)
    except OSError as error:
        return "unchecked", f"the project cannot be copied: {one_line(str(error))}"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _with_load_marker(source: str, mark: Path) -> str:
    """The source, made to create `mark` as it loads: after its first imports, and before anything that may exit."""
    first = next(node for node in parse(source).body if not isinstance(node, ast.Expr | ast.Import | ast.ImportFrom))
    lines = source.split("\n")
    lines.insert(first_line(first) - 1, f"__import__('pathlib').Path({str(mark)!r}).touch()")
    return "\n".join(lines)


def _paths_to_copy(root: Path, file: Path, scratch: Path, confinement: Confinement) -> list[Path] | None:
    """Each folder before its contents, without secrets, sockets and what cannot be read. None if it is too much."""
    total, found = 0, [root]
    allowed = ["/"] if confinement.mode == "off" else [*confinement.readable, *confinement.writable]
    for path in found:
        if path.is_symlink() or not path.is_dir():
            continue
        for inner in path.iterdir():
            is_hidden = is_secret(inner.name) and not any(map(inner.is_relative_to, allowed))
            is_left_out = (is_hidden or inner.name in _LEFT_OUT) and not file.is_relative_to(inner)
            is_plain = os.access(inner, os.R_OK) and (inner.is_file() or (inner.is_dir() and os.access(inner, os.X_OK)))
            if not is_left_out and inner != scratch and (inner.is_symlink() or is_plain):
                found.append(inner)
                total += inner.lstat().st_size
        if total > _MAX_PROJECT_BYTES:
            return None
    return found


def _copy(path: Path, to: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        to.mkdir(parents=True)  # writable, whatever the user's own folder is
    else:
        shutil.copy2(path, to, follow_symlinks=False)
