"""Finds the file of an installed module, without importing it."""

import subprocess
import sys
from pathlib import Path

from teco.records.errors import InputError

# Asking for a top-level package runs none of its code.
_FIND = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(*(spec.submodule_search_locations or () if spec else ()), sep="\\n")
"""


def locate(name: Path, python: str | None = None) -> Path:
    """A path stays as it is. `package.module` is looked up in that Python's environment."""
    top, *rest = str(name).split(".")
    is_module = rest and rest[-1].lower() not in ("py", "json") and all(part.isidentifier() for part in (top, *rest))
    if not is_module or name.exists():
        return name
    command = [python or sys.executable, "-c", _FIND, top]
    try:
        found = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        raise InputError(f"--python {python}: no such executable") from None
    for folder in filter(None, found.stdout.splitlines()):
        path = Path(folder, *rest)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    raise InputError(f"cannot read {name}: no such file, and no such module is installed")
