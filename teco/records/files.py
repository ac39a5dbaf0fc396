"""File helpers: atomic writes, a full disk, and reading the end of a log."""

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from teco.records.errors import DiskFullError

_PARTIAL = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FREE_BYTES = 4 * 2**20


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
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # it names no file, or the partial one
    finally:
        partial.unlink(missing_ok=True)


def require_room(*folders: Path) -> None:
    """For folders that another process writes to, whose failure would look like a fault of the kernel."""
    for folder in filter(_is_full, folders):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


@contextlib.contextmanager
def explaining_full_disk(saved: Callable[[], str], *folders: Path) -> Iterator[None]:
    """`saved` says what is not lost. A failed write often names no file, so the full one of `folders` is named."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in _NO_ROOM):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, OSError):
            raise
        path = cause.filename or next(filter(_is_full, folders), folders[0])
        raise DiskFullError(f"cannot write to {path}: {(cause.strerror or '').lower()}. {saved()}") from cause


def _is_full(folder: Path) -> bool:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return False
    return usage.total > 0 and usage.free < _LEAST_FREE_BYTES  # some file systems report no size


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
