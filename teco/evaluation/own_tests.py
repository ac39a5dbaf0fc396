"""Runs the spec's `tests` command on a copy of the project, with another module in the kernel file's place."""

import ast
import shlex
import shutil
from pathlib import Path
from typing import Literal

from teco.evaluation.pool import WorkerPool
from teco.records.packages import install_folder, place_of, project_root
from teco.records.syntax import first_line, parse
from teco.records.text import one_line
from teco.workload.files import read_source, repository_root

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
    if not _is_small(copied):
        return "unchecked", f"{copied} is over {_MAX_PROJECT_BYTES // 2**20} MB, too large to copy"
    folder = pool.new_folder()
    copy, loaded = folder / "project" / root.name, folder / "loaded"
    shutil.copytree(
        copied, copy / copied.relative_to(root), symlinks=True, ignore=lambda _, names: _LEFT_OUT & {*names}
    )
    replaced = copy / file.relative_to(root)
    # The copy must come before an installed package, or the tests would pass without meeting the change.
    search = copy / place.root.relative_to(root) if place.package and place.root.is_relative_to(root) else copy
    script = f'export PYTHONPATH={shlex.quote(str(search))}"${{PYTHONPATH:+:$PYTHONPATH}}"\n{command}'

    def run(source: str) -> tuple[int, str]:
        replaced.unlink()  # it may be a link to the user's own file
        replaced.write_text(source, encoding="utf-8")
        return pool.run_command(["sh", "-c", script], copy, seconds=_SECONDS)

    try:
        status, output = run(_leaving_a_mark(module, loaded))
        if status == 0:
            return ("pass", "") if loaded.exists() else ("unchecked", f"they never load the changed {file.name}")
        if run(read_source(file))[0] != 0:
            return "unchecked", "it fails with the original too"
        return "fail", one_line(output[-300:], 300)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _leaving_a_mark(source: str, mark: Path) -> str:
    """Before anything that may exit, and after the imports that have to be first."""
    first = next(node for node in parse(source).body if not isinstance(node, ast.Expr | ast.Import | ast.ImportFrom))
    lines = source.split("\n")
    lines.insert(first_line(first) - 1, f"__import__('pathlib').Path({str(mark)!r}).touch()")
    return "\n".join(lines)


def _is_small(root: Path) -> bool:
    total, folders = 0, [root]
    while folders and total <= _MAX_PROJECT_BYTES:
        for path in folders.pop().iterdir():
            if path.name not in _LEFT_OUT:
                total += path.lstat().st_size
                folders += [path] if path.is_dir() and not path.is_symlink() else []
    return total <= _MAX_PROJECT_BYTES
