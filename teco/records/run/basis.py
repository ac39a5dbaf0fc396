"""What a run's verdicts rest on. They are reused only while all of it is the same."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from teco.records.jobs.protocol import Environment


@dataclass(frozen=True)
class VerdictBasis:
    versions: dict[str, str]  # of Python, torch, Triton and TECO
    files: dict[str, str]  # digests, by path

    def changes_since(self, earlier: "VerdictBasis | None") -> list[str]:
        """The names of what differs. The journals of earlier releases hold no basis."""
        if earlier is None:
            return ["TECO"]
        then, now = earlier.files | earlier.versions, self.files | self.versions
        return [name for name in then | now if then.get(name) != now.get(name)]

    def edited_files(self) -> list[str]:
        return [path for path, digest in self.files.items() if _digest(Path(path)) != digest]


def versions_of(environment: Environment) -> dict[str, str]:
    return {"Python": environment.python, "torch": environment.torch, "Triton": environment.triton, "TECO": _own_code()}


def file_digests(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path): _digest(path) for path in paths}


@functools.cache
def _own_code() -> str:
    """A digest, since a version number would miss a check that changed between two releases."""
    modules = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256("".join(map(_digest, modules)).encode()).hexdigest()[:16]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ""
