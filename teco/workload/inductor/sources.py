"""Finds Inductor's output code: in files of its own, in TORCH_TRACE logs, and in TORCH_LOGS=output_code logs."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import webencodings

from teco.records.errors import InputError

MAX_CODE_BYTES = 32_000_000
MOST_FILES = 20_000

_SUFFIXES = (".py", ".log", ".txt")
_KERNEL = "async_compile.triton("
_TRACED = re.compile(r'\] \{"inductor_output_code":')
_LOGGED = re.compile(r".*?\[__output_code\] ?(.*)", re.DOTALL)
_LOG_LINE = re.compile(r"(\[rank\d+\]:)?[VIWEC]\d{4} \d\d:")


@dataclass(frozen=True)
class OutputCode:
    place: str  # the file, and in a log the line
    text: str


def find_output_code(path: Path) -> Iterator[OutputCode]:
    """Each distinct text that holds a Triton kernel. Every rank of a job logs the same ones."""
    files = [path]
    if path.is_dir():
        found = (file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        files = sorted(itertools.islice(found, MOST_FILES + 1))
        if len(files) > MOST_FILES:
            raise InputError(f"{path} holds more than {MOST_FILES:,} files; name a smaller folder or one file")
    seen = set()
    for code in itertools.chain.from_iterable(map(_read, files)):
        if _KERNEL in code.text and hash(code.text) not in seen:
            seen.add(hash(code.text))
            yield code


def _read(file: Path) -> Iterator[OutputCode]:
    try:
        with file.open("rb") as data:
            _, encoding = webencodings.decode(data.read(2), "utf-8")  # the rest is streamed, as a log may be huge
        with file.open(encoding=encoding.codec_info.name, errors="replace") as text:
            lines = (line.removeprefix("\ufeff") for line in iter(lambda: text.readline(MAX_CODE_BYTES), ""))
            is_log = file.suffix.lower() != ".py" and any(map(_LOG_LINE.match, lines))
            text.seek(0)
            if is_log:
                yield from _in_log(file, lines)
            else:
                yield _size_checked(str(file), text.read(MAX_CODE_BYTES + 2).removeprefix("\ufeff"))
    except OSError as error:
        raise InputError(f"cannot read {file}: {(error.strerror or '').lower()}") from None


def _in_log(file: Path, lines: Iterable[str]) -> Iterator[OutputCode]:
    """A trace indents a record's payload by a tab, while a plain log puts its prefix before every line."""
    start, traced, kept = 0, False, list[str]()
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        logged = _LOGGED.match(line) if "[__output_code]" in line else None
        if start and traced and line.startswith("\t"):
            kept.append(line[1:])
        elif start and not traced and line and not (logged and logged[1].startswith("Output code")):
            kept += [logged[1] or "\n"] if logged else []
        else:
            if start:
                yield _size_checked(f"{file}:{start}", "".join(kept))
            traced, kept = bool(_TRACED.search(line)), []
            start = number if traced or (logged and logged[1].startswith("Output code:")) else 0


def _size_checked(place: str, text: str) -> OutputCode:
    if len(text) > MAX_CODE_BYTES and _KERNEL in text:
        raise InputError(f"{place}: the code is larger than the limit of {MAX_CODE_BYTES:,} bytes")
    return OutputCode(place, text)
