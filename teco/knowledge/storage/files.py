"""Reads the store's files, and locks the store for writing."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

import webencodings

from teco.knowledge.schema import FORMAT_VERSION
from teco.records.errors import InputError

_CONFLICT = re.compile(r"(?:\A\ufeff?|[\r\n])<{7}(?:\s)")


class DamagedFileError(Exception):
    """A file cannot be understood. It is reported, skipped and left unchanged."""


class NewerFormatError(InputError):
    """A file was written by a later TECO, whose meaning this one could get wrong."""


def check_format(path: Path, version: object, remedy: str = "") -> None:
    if not re.fullmatch(r"[0-9]{1,9}(\.0)?", str(version)):
        raise DamagedFileError(f"format_version must be a whole number, not {str(version)[:40]!r}")
    if float(str(version)) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version {version}, and this TECO reads up to {FORMAT_VERSION}. "
            f"Upgrade TECO{remedy}, or name another store with --knowledge."
        )


def read_text(path: Path, limit_mb: int) -> tuple[str, str]:
    """The text and its encoding. `to_bytes` gives the very same bytes back, whatever they were."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit_mb * 2**20:
                raise DamagedFileError(f"larger than {limit_mb} MB")
            data = file.read()
        text, detected = webencodings.decode(data, "utf-8", "surrogateescape")
        encoding = detected.codec_info.name
        if to_bytes(text, encoding) != data:  # decoding dropped the byte order mark
            text = "\ufeff" + text
    except OSError as error:
        raise DamagedFileError(error.strerror) from error
    except (UnicodeDecodeError, UnicodeEncodeError) as error:  # broken UTF-16, which could not be written back
        raise DamagedFileError(f"not valid {error.encoding}") from error
    if "<<<<<<<" in text and _CONFLICT.search(text) and ">>>>>>>" in text:
        raise DamagedFileError("has an unresolved merge conflict")
    return text, encoding


def to_bytes(text: str, encoding: str) -> bytes:
    return text.encode(encoding, "surrogateescape")


def readable(text: str, errors: str = "backslashreplace") -> str:
    """Text from `read_text` for parsing and display. Bytes that are not UTF-8 become escapes, which lose nothing."""
    return to_bytes(text, "utf-8").decode("utf-8-sig", errors).replace("\r\n", "\n").replace("\r", "\n")


def locked(folder: Path) -> AbstractContextManager[object]:
    """One writer at a time. The system frees the lock when its holder dies, so none is ever left behind."""
    import filelock  # slow to import, and readers take no lock

    # Earlier versions of TECO call flock on this file, and would not notice that it had been deleted.
    return filelock.FileLock(folder / ".lock", preserve_lock_file=True, poll_interval=0.01)
