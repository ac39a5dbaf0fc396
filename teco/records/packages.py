"""Finds a Python file's package and project root, without importing anything."""

import re
from dataclasses import dataclass
from pathlib import Path

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)", re.MULTILINE)
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class PackageLocation:
    package: str  # empty for a lone script
    root: Path  # the folder that has to be on sys.path
    module: str


def place_of(file: Path, source: str = "") -> PackageLocation:
    """The package that a file belongs to. Relative imports in `source` imply one, even without an __init__.py."""
    depth = max(map(len, _RELATIVE_IMPORT.findall(source)), default=0)
    names: list[str] = []
    folder = file.parent
    while folder != folder.parent and (len(names) < depth or _is_package(folder)):
        names.insert(0, folder.name)
        folder = folder.parent
    return PackageLocation(".".join(names), folder, ".".join(names + [file.stem] * (file.stem != "__init__")))


def spelled_in(file: Path, source: str, module: str) -> str:
    """The name under which `file` should import `module`: relative if its own imports are, as it may be vendored."""
    here, there = place_of(file, source).package.split("."), module.split(".")
    shared = max(length for length in range(len(here) + 1) if here[:length] == there[:length])
    if not (shared and here[0] and re.search(r"^from\s+\.", source, re.MULTILINE)):
        return module
    return "." * (len(here) - shared + 1) + ".".join(there[shared:])


def project_root(file: Path) -> Path | None:
    """The nearest folder that is a project's top, or that packages are installed in."""
    marked = (f for f in file.parents if f.name in _INSTALL_FOLDERS or any((f / m).exists() for m in _PROJECT_MARKS))
    return next(marked, None)


def install_folder(file: Path) -> Path | None:
    return next((folder for folder in file.parents if folder.name in _INSTALL_FOLDERS), None)


def _is_package(folder: Path) -> bool:
    """A folder inside a package belongs to it, even without an __init__.py of its own."""
    return folder.name.isidentifier() and any((each / "__init__.py").is_file() for each in (folder, folder.parent))
