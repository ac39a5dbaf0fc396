"""Finds and ends the processes that TECO started. It also runs as a script, with the standard library alone."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

# The worker ends, and removes its scratch folder, once its input closes. Signals are for whatever does not.
_ESCALATION = ((0.3, signal.SIGTERM), (0.7, signal.SIGKILL))


def process_tree(root: int) -> list[int]:
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(entry.name)] = int(_status(int(entry.name))[1])
    tree = [root]
    for member in tree:
        tree += [pid for pid, parent in parents.items() if parent == member]
    return tree


def leave() -> NoReturn:
    """Becomes this script. That ends every thread first, or one would journal its job's death as a kernel's fault."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, "-I", "-S", __file__])


def _end_descendants() -> None:
    running = process_tree(os.getpid())[1:]
    for seconds, number in _ESCALATION:
        running = list({pid for root in _still_running(running, seconds) for pid in process_tree(root)})
        for pid in running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
    _still_running(running, 0.5)


def _still_running(processes: list[int], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (processes := [*filter(_is_running, processes)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes


def _is_running(pid: int) -> bool:
    try:
        return _status(pid)[0] != b"Z"
    except (OSError, IndexError):
        return False


def _status(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


if __name__ == "__main__":
    _end_descendants()
    sys.exit(130)
