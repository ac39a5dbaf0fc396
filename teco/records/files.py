"""File helpers: atomic writes, and reading the end of a log."""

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


def read_tail(path: Path, size: int) -> str:
    """The last `size` bytes as stripped text, or "" if the file cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
