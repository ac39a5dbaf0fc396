"""Records the calls into a kernel file: inside the user's own program, or in the worker for the file's own tests.

For a command this package is copied to a folder on PYTHONPATH, under the name `sitecustomize`, so that every Python
that the command starts imports it. It therefore imports nothing of TECO, and torch only once the program has.
"""

import importlib
import os
import sys
from pathlib import Path


def _run_the_hidden_sitecustomize(folder: Path) -> None:
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != str(folder)]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _folder = Path(__file__).resolve().parent.parent
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036 - a launcher may run in any Python
            from .startup import start

            start(_folder)
    finally:
        _run_the_hidden_sitecustomize(_folder)
