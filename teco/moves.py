"""Keeps the module paths and names of released versions importable, by the table in moves.txt."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


def _read_table() -> Iterator[tuple[str, tuple[str, dict[str, str]]]]:
    """Each old module, with its successor and the names that have changed."""
    # No pathlib: importing it from inside an import hook could deadlock with another thread.
    with open(f"{__file__.removesuffix('py')}txt", encoding="utf-8") as table:  # noqa: PTH123
        rows = [line.split() for line in table if not line.startswith("#")]
    for old, new, *names in rows:
        package, _, members = old.removesuffix("}").partition("{")
        for member in members.split(","):
            successor = old if new == "=" else new.replace("*", member)
            yield f"teco.{package}{member}", (f"teco.{successor}", dict(name.split("=") for name in names))


MOVES = dict(_read_table())


def find_old_path(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """An old path gives the new module itself, not a copy of its names."""
    if name not in MOVES:
        return None
    spec, own = PathFinder.find_spec(name, path), name.replace(".", "/")
    if spec is None or not (spec.origin or "").endswith((f"{own}.py", f"{own}/__init__.py")):
        spec = ModuleSpec(name, None)
    spec.loader = _OldPathLoader(name, spec.origin or "")
    return spec


class _OldPathLoader(SourceFileLoader):
    """Loads the module at an old path, or else its successor, and makes it answer to the old names."""

    def exec_module(self, module: ModuleType) -> None:
        successor, names = MOVES[self.name]
        if self.path:
            super().exec_module(module)
        else:
            module = sys.modules[self.name] = importlib.import_module(successor)
        earlier = vars(module).get("__getattr__")

        def old_name(name: str) -> object:
            if name == "__all__":
                return [*(each for each in vars(importlib.import_module(successor)) if each[0] != "_"), *names]
            home, _, new_name = names.get(name, name).rpartition(":")
            # A module that became a package leaves its submodules, and its special names, to the import system.
            is_own = name.startswith("__") or PathFinder.find_spec(name, vars(module).get("__path__", []))
            if name in names or (successor != module.__name__ and not is_own):
                return getattr(importlib.import_module(f"teco.{home}" if home else successor), new_name)
            if earlier:
                return earlier(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = old_name
