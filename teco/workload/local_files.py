"""The user's other files that a kernel file or a spec needs, found without running anything."""

import ast
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from teco.records.errors import InputError
from teco.records.packages import install_folder, place_of, project_root
from teco.source.files import read_source
from teco.source.parsing import parse

MOST_MODULES = 5_000


def needed_files(files: Iterable[Path]) -> list[Path]:
    """The files themselves, the data files beside them that they name, and the modules that they may import.

    A package comes whole, since it may import its parts by name. What is installed is left out, but for the files'
    own package.
    """
    found: dict[Path, None] = {}
    for file in files:
        source = _source(file)
        place = place_of(file, source)
        roots = [] if install_folder(file) else [place.root, file.parent, project_root(file) or file.parent]
        own_package = _modules(place.root, place.package.partition(".")[0]) if place.package else []
        waiting, looked_for = [file, *own_package], {place.package.partition(".")[0]}
        found |= dict.fromkeys(_data_files(file, source))
        while waiting:
            if (module := waiting.pop()) in found:
                continue
            found[module] = None
            if len(found) > MOST_MODULES:
                raise InputError(f"{file} may import more than the limit of {MOST_MODULES:,} of your files")
            names = _imported(_source(module)) - looked_for if roots else set()
            looked_for |= names
            waiting += [path for name in names for root in dict.fromkeys(roots) for path in _modules(root, name)]
    return sorted(path for path in found if path.is_file())


def _modules(root: Path, name: str) -> Iterator[Path]:
    if (root / f"{name}.py").is_file():
        yield root / f"{name}.py"
    for folder, folders, names in os.walk(root / name):
        folders[:] = [each for each in folders if each.isidentifier() and not Path(folder, each, "pyvenv.cfg").exists()]
        yield from (Path(folder, each) for each in names if each.endswith(".py"))


def _imported(source: str) -> set[str]:
    nodes = list(ast.walk(parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def _data_files(file: Path, source: str) -> Iterator[Path]:
    """Never a hidden one, such as .env."""
    texts = {node.value for node in ast.walk(parse(source)) if isinstance(node, ast.Constant)}
    for path in (Path(text) for text in texts if isinstance(text, str) and not text.endswith(".py")):
        visible = not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
        if visible and os.path.isfile(file.parent / path):  # noqa: PTH113 - unlike Path.is_file, it never raises
            yield file.parent / path


def _source(file: Path) -> str:
    try:
        return read_source(file)
    except InputError:
        return ""  # whoever imports it gets the error
