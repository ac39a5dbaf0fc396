"""The user's other files that a kernel file or a spec needs, found without running anything."""

import ast
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from teco.records.errors import InputError
from teco.records.packages import install_folder, place_of, project_root
from teco.source.files import read_source
from teco.source.parsing import parse

MOST_MODULES = 5_000


def needed_files(files: Iterable[Path], search_path: Sequence[Path] = ()) -> list[Path]:
    """The files themselves, the modules that they may import, and the data files that any of these names.

    A package comes whole, since it may import its parts by name. What is installed is left out, but for the files'
    own package.
    """
    found: dict[Path, None] = {}
    data: set[Path] = set()
    for file in files:
        place = place_of(file, _source(file))
        roots = [] if install_folder(file) else [place.root, file.parent, project_root(file) or file.parent]
        roots += [root for root in search_path if not install_folder(root / file.name)]
        own_package = _modules(place.root, place.package.partition(".")[0]) if place.package else []
        waiting, looked_for = [file, *own_package], {place.package.partition(".")[0]}
        while waiting:
            if (module := waiting.pop()) in found:
                continue
            found[module] = None
            if len(found) > MOST_MODULES:
                raise InputError(f"{file} may import more than the limit of {MOST_MODULES:,} of your files")
            imported, texts = _mentions(_source(module) if roots or module == file else "")
            data.update(_data_files(module, texts))
            names = imported - looked_for
            looked_for |= names
            waiting += [path for name in names for root in dict.fromkeys(roots) for path in _modules(root, name)]
    return sorted(path for path in {*found, *data} if path.is_file())


def _modules(root: Path, name: str) -> Iterator[Path]:
    if (root / f"{name}.py").is_file():
        yield root / f"{name}.py"
    for folder, folders, names in os.walk(root / name):
        folders[:] = [each for each in folders if each.isidentifier() and not Path(folder, each, "pyvenv.cfg").exists()]
        yield from (Path(folder, each) for each in names if each.endswith(".py"))


@functools.lru_cache(MOST_MODULES)  # the files of one package share its modules
def _mentions(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The top-level names that it imports, and its strings that may name a data file."""
    nodes = list(ast.walk(parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    paths = frozenset(text for text in texts if "\n" not in text and not text.endswith(".py"))
    return frozenset(name.partition(".")[0] for name in names), paths


def _data_files(file: Path, texts: Iterable[str]) -> Iterator[Path]:
    """Never a hidden one, such as .env."""
    for path in map(Path, texts):
        visible = not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
        if visible and os.path.isfile(file.parent / path):  # noqa: PTH113 - unlike Path.is_file, it never raises
            yield file.parent / path


def _source(file: Path) -> str:
    try:
        return read_source(file)
    except InputError:
        return ""  # whoever imports it gets the error
