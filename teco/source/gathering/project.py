"""Follows imports between a project's files to where a name is defined. Nothing is run."""

import ast
import contextlib
import functools
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from teco.records.errors import InputError
from teco.records.packages import PackageLocation, place_of, project_root, spelled_in
from teco.source.definitions import Definitions
from teco.source.files import read_source
from teco.source.statements import Import, Statement

_FRAMEWORKS = ("torch", "triton", "numpy")


@dataclass(frozen=True, eq=False)
class ProjectFile:
    path: Path
    place: PackageLocation
    definitions: Definitions

    def absolute(self, module: str) -> str:
        with contextlib.suppress(ImportError):
            return importlib.util.resolve_name(module, self.place.package)
        return module

    def imports_of(self, name: str) -> list[Import]:
        """In a form that means the same in any other file."""
        found = (item for item in self.definitions.imports if item.binds == name)
        return [replace(item, module=item.module and self.absolute(item.module)) for item in found]

    @functools.cached_property
    def rebound(self) -> frozenset[str]:
        """Globals that its functions assign, so that a copy or an import of them would go stale."""
        nodes = (node for statement in self.definitions.statements for node in statement.walk())
        return frozenset(name for node in nodes if isinstance(node, ast.Global) for name in node.names)


@dataclass(frozen=True)
class Definition:
    file: ProjectFile
    name: str

    @property
    def statements(self) -> list[Statement]:
        return self.file.definitions.defining([self.name])


class Project:
    """The entry file, and the files of its own package and of the packages that its call runs through."""

    def __init__(self, path: Path, source: str, traced: Iterable[Path]) -> None:
        self.entry = ProjectFile(path, place_of(path, source), Definitions(source, str(path)))
        self._files: dict[Path, ProjectFile | None] = {path: self.entry}
        places = [self.entry.place, *map(place_of, traced)]
        own = [*(place.root for place in places), path.parent, project_root(path)]
        self._roots = [root for root in dict.fromkeys(own) if root]

    def spelling(self, module: str) -> str:
        return spelled_in(self.entry.path, self.entry.definitions.source, module)

    def imports_entry(self, file: ProjectFile) -> bool:
        """Such a file may be half loaded while the entry file loads, which can then import no more from it."""
        name = self.entry.place.module.rpartition(".")[2]
        for item in file.definitions.imports:
            parts = [*(file.absolute(item.module).split(".") if item.module else []), *item.name.split(".")]
            if name in parts and (self._module(parts) or self._module(parts[:-1])) is self.entry:
                return True
        return False

    def definition(
        self, file: ProjectFile, dotted: str, seen: frozenset[tuple[Path, str]] = frozenset()
    ) -> Definition | None:
        """Of `name`, or of `module.name` after the file imported that module."""
        if (file.path, dotted) in seen:
            return None
        seen |= {(file.path, dotted)}
        name, dot, rest = dotted.partition(".")
        if file.definitions.defining([name]):
            return None if dot else Definition(file, name)
        if imports := file.imports_of(name):
            return self._named(imports[-1].meaning.replace(":", ".") + dot + rest, seen)
        starred = (self._named(f"{item.module}.{dotted}", seen) for item in reversed(file.imports_of("*")))
        return next(filter(None, starred), None)

    def _named(self, path: str, seen: frozenset[tuple[Path, str]]) -> Definition | None:
        parts = path.split(".")
        for length in range(len(parts) - 1, 0, -1):
            if parts[0] not in _FRAMEWORKS and (file := self._module(parts[:length])):
                return self.definition(file, ".".join(parts[length:]), seen)
        return None

    def _module(self, parts: list[str]) -> ProjectFile | None:
        if not parts or not all(part.isidentifier() for part in parts):
            return None
        for root in self._roots:
            folder = root.joinpath(*parts)
            for path in (folder / "__init__.py", folder.with_suffix(".py")):
                if path.is_file():
                    package = ".".join(parts if path.name == "__init__.py" else parts[:-1])
                    return self._read(path.resolve(), PackageLocation(package, root, ".".join(parts)))
        return None

    def _read(self, path: Path, place: PackageLocation) -> ProjectFile | None:
        if path not in self._files:
            try:
                self._files[path] = ProjectFile(path, place, Definitions(read_source(path), str(path)))
            except InputError:
                self._files[path] = None  # what it defines is then only imported
        return self._files[path]
