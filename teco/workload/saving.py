"""Chooses where generated files go, and saves them without overwriting the user's own."""

import os
from collections.abc import Callable
from pathlib import Path

from teco.records.errors import InputError
from teco.records.files import write_atomically
from teco.records.packages import install_folder
from teco.workload.discovery import spec_beside


def spec_home(file: Path, elsewhere: Path) -> Path:
    """Where to save a spec: beside the kernel file, unless that is installed or its folder is read-only."""
    beside = spec_beside(file)
    is_own = os.access(file.parent, os.W_OK) and install_folder(file.resolve()) is None
    return beside if is_own else elsewhere / beside.name


def require_free(file: Path, companion: Callable[[Path], Path], *, force: bool) -> None:
    """Raises unless a Python file and its companion can both be written. Call it before doing any work."""
    if file.suffix.lower() != ".py" or file.is_dir():
        raise InputError(f"--output must name a Python file, not {file}")
    for path in (file, companion(file)):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {path}: {folder} is not a writable folder")
        if os.path.lexists(path) and not force:
            raise InputError(f"{path} exists; name another file with --output, or replace it with --force")


def free_name(path: Path, *companions: str) -> Path:
    """The path, numbered if it is taken. `companions` are suffixes under which its name must be free too."""
    free, number = path, 1
    while any(os.path.lexists(free.with_suffix(suffix)) for suffix in (path.suffix, *companions)):
        number += 1
        free = path.with_stem(f"{path.stem}_{number}")
    return free


def save(path: Path, contents: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents.encode() if isinstance(contents, str) else contents, durable=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {(error.strerror or '').lower()}") from None


def shown(path: Path) -> Path:
    """Relative to the current folder, if it lies there."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
