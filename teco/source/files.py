"""Reads Python files as people save them."""

import codecs
import io
import re
import tokenize
from pathlib import Path

from teco.records.errors import InputError
from teco.source.parsing import NestingError, parse, with_newlines

MAX_SOURCE_BYTES = 1_000_000
# Control characters but for tabs and line ends, the marks that reorder text, and Unicode's own line breaks.
_HIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]|\r(?!\n)")
_CODING = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


def read_as_saved(path: Path) -> str:
    """The file's text with its own line endings, and its BOM if it has one."""
    try:
        return _read_bytes(path).decode(saved_encoding(path))
    except (SyntaxError, UnicodeDecodeError):
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 or declare its coding") from None


def saved_encoding(path: Path) -> str:
    data = _read_bytes(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return tokenize.detect_encoding(io.BytesIO(data).readline)[0].removesuffix("-sig")


def read_source(path: Path) -> str:
    source = normalised(read_as_saved(path))
    require_valid(source, str(path))
    return source


def normalised(text: str) -> str:
    """Text that can be written as UTF-8 and split into lines at newlines."""
    text = with_newlines(text)
    return _CODING.sub(r"\1utf-8", text if text.endswith("\n") else text + "\n")


def require_valid(source: str, name: str) -> None:
    if len(source) > MAX_SOURCE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
    try:
        compile(parse(source), name, "exec", dont_inherit=True)
    except NestingError as error:
        raise InputError(f"TECO cannot read {name}: {error.msg}") from None
    except SyntaxError as error:
        line = f": {error.text.strip()}" if error.text else ""
        raise InputError(f"{name}, line {error.lineno or 1}: syntax error: {error.msg}{line}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{name} is not Python source: {error}") from None


def new_hidden_character(source: str, original: str) -> str | None:
    """Says where the source has a control or bidirectional character that the original lacks."""
    for found in _HIDDEN.finditer(source):
        if found[0] not in original:
            number = source.count("\n", 0, found.start())
            return f"line {number + 1} has the control or bidirectional character U+{ord(found[0]):04X}"
    return None


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a Python file")
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {(error.strerror or str(error)).lower()}") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
    return data


def repository_root(file: Path) -> Path | None:
    return next((folder for folder in file.parents if (folder / ".git").exists()), None)
