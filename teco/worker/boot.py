"""Starts the worker in any Python that has numpy, torch and Triton, whether or not it has TECO.

python boot.py serve SCRATCH    forks a process for each JobOrder on stdin
python boot.py once FOLDER      runs the job in FOLDER, for tools that must wrap a process
python boot.py exec FILE        runs the ConfinedCommand in FILE
"""

import importlib.util
import sys
from pathlib import Path


def import_teco_from_here() -> None:
    """Imports TECO alone: the rest of its site-packages would shadow the user's torch and Triton."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("teco", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["teco"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["teco"])


if __name__ == "__main__":
    import_teco_from_here()
    from teco.worker import server
    from teco.worker.confinement.entering import run_confined

    {"serve": server.serve, "once": server.run_wrapped_job, "exec": run_confined}[sys.argv[1]](Path(sys.argv[2]))
