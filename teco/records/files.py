"""Writes a file so that no reader ever sees half of it."""

import os
import threading
from pathlib import Path

_PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write, then rename. A `durable` file is on disk before it replaces the old one."""
    path = path.resolve()  # keeps a symbolic link a link
    partial = path.with_name(f".{os.getpid()}-{threading.get_ident()}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(_PARTIAL)
