"""Splits Markdown, reST, HTML and Python files into passages, each with its file and line. Nothing is run."""

import ast
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import Literal

from teco.knowledge.storage.files import DamagedFileError, read_text, readable
from teco.records.errors import InputError
from teco.records.text import one_line, printable
from teco.source.parsing import first_line, parse

MAX_FILE_MB = 2
MAX_TOTAL_MB = 20
MAX_FILES = 2000
_MAX_ENTRIES = 200_000  # of any kind, in the folders that are searched for documents
_PASSAGE_CHARACTERS = 2500
_NAME_CHARACTERS = 300
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_UNDERLINE = re.compile(r"([=~^*#\"'+-])\1{2,}\s*")


@dataclass(frozen=True)
class Passage:
    source: str  # "guide/tuning.md, line 12", or the name of a function of Triton's
    text: str
    kind: Literal["prose", "code", "api"]


@dataclass(frozen=True)
class Document:
    name: str  # relative to the folder that the user named, so that the store gets no absolute path
    passages: tuple[Passage, ...]


_Section = tuple[int, str, Literal["prose", "code"]]  # its first line, text and kind


def read_documents(paths: Sequence[Path], on_skip: Callable[[str], None]) -> dict[Path, Document]:
    """A file that cannot be read is an error if it was named, and is skipped if it was found in a folder."""
    files: dict[Path, tuple[str, bool]] = {}
    size = 0
    for given in paths:
        for path, name in _files_under(given):
            size += 0 if path in files else min(path.stat().st_size, MAX_FILE_MB * 2**20)
            files.setdefault(path, (name, given.is_file()))
            if len(files) > MAX_FILES or size > MAX_TOTAL_MB * 2**20:
                raise InputError(f"that is more than {MAX_FILES:,} files or {MAX_TOTAL_MB} MB; name a smaller folder")
    documents = {}
    for path, (name, was_named) in files.items():
        try:
            documents[path] = _read(path, name)
        except DamagedFileError as error:
            if was_named:
                raise InputError(f"cannot study {name}: {error}") from None
            on_skip(f"skipped {name}: {error}")
    if not documents:
        raise InputError(f"found no readable {_KINDS} file in {', '.join(map(str, paths))}")
    return documents


def parsed(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences in third-party code
            return parse(textwrap.dedent(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return None


def _files_under(given: Path) -> Iterator[tuple[Path, str]]:
    root = given.resolve()
    if not root.exists():
        hint = "; TECO downloads nothing, so save the page first" if re.match(r"https?:", str(given)) else ""
        raise InputError(f"there is no file or folder {given}{hint}")
    if not root.is_dir():
        if not root.is_file() or root.suffix.lower() not in _READERS:
            raise InputError(f"{given} is not a {_KINDS} file ({', '.join(_READERS)})")
        yield root, one_line(root.name, _NAME_CHARACTERS)
        return
    entries = 0
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        if (entries := entries + len(names) + 1) > _MAX_ENTRIES:
            raise InputError(f"{given} holds more than {_MAX_ENTRIES:,} files; name a smaller folder")
        for path in (Path(folder, name) for name in sorted(names)):
            if path.suffix.lower() in _READERS and path.is_file():
                yield path, one_line(str(path.relative_to(root.parent)), _NAME_CHARACTERS)


def _read(path: Path, name: str) -> Document:
    text = readable(read_text(path, MAX_FILE_MB)[0])
    if "\0" in text:
        raise DamagedFileError("it is not text")
    passages = [
        Passage(f"{name}, line {line}", piece, kind)
        for start, section, kind in _READERS[path.suffix.lower()](printable(text))
        for line, piece in _pieces(start, section, kind)
    ]
    return Document(name, tuple(passages))


def _pieces(start: int, text: str, kind: str) -> Iterator[tuple[int, str]]:
    """Long prose is cut between paragraphs. A function stays whole, so that it can be parsed."""
    while text.strip():
        start += text[: len(text) - len(text.lstrip())].count("\n")
        text = text.lstrip("\n")
        end = len(text)
        if kind == "prose" and end > _PASSAGE_CHARACTERS:
            breaks = (text.rfind(mark, _PASSAGE_CHARACTERS // 4, _PASSAGE_CHARACTERS) for mark in ("\n\n", "\n", " "))
            end = next((at for at in breaks if at > 0), _PASSAGE_CHARACTERS)
        if piece := text[:end].rstrip():
            yield start, piece
        start, text = start + text[:end].count("\n"), text[end:]


def _markdown_or_rest(text: str) -> Iterator[_Section]:
    """Markdown and reST: a section starts at a `#` heading or an underlined one, outside fenced code."""
    lines = text.split("\n")
    start, fenced = 0, False
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        fenced ^= line.lstrip().startswith("```")
        is_heading = re.match(r"#{1,6} ", line) or (line.strip() and _UNDERLINE.fullmatch(following))
        if is_heading and not fenced:
            yield start + 1, "\n".join(lines[start:number]), "prose"
            start = number
    yield start + 1, "\n".join(lines[start:]), "prose"


def _python(text: str) -> Iterator[_Section]:
    """Each statement that defines something is code. The docstring and the comments between are prose."""
    if (tree := parsed(text)) is None:
        raise DamagedFileError("it is not valid Python")
    lines = text.split("\n")
    done = 0
    for node in [*tree.body, None]:
        first = first_line(node) if node else len(lines) + 1
        yield done + 1, "\n".join(re.sub(r"^\s*# ?(%%)?", "", line) for line in lines[done : first - 1]), "prose"
        done = (node.end_lineno or first) if node else done
        code = "\n".join(lines[first - 1 : done])
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            yield first, str(node.value.value), "prose"
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) or re.search(r"\b(tl|triton)\.|num_warps", code):
            yield first, code, "code"


class _HtmlSections(HTMLParser):
    _HIDDEN = frozenset({"script", "style", "nav", "footer", "title", "svg"})
    _BLOCKS = frozenset({"p", "div", "li", "tr", "pre", "dt", "dd", "br"})

    def __init__(self) -> None:
        super().__init__()
        self.sections: list[tuple[int, list[str]]] = [(1, [])]
        self._hidden = 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden += tag in self._HIDDEN
        if re.fullmatch(r"h[1-6]", tag):
            self.sections.append((self.getpos()[0], []))
        elif tag in self._BLOCKS and self.sections[-1][1]:
            self.handle_data("\n\n")

    def handle_endtag(self, tag: str) -> None:
        self._hidden = max(0, self._hidden - (tag in self._HIDDEN))

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.sections[-1][1].append(data)


def _html(text: str) -> Iterator[_Section]:
    page = _HtmlSections()
    try:
        page.feed(text)
        page.close()
    except AssertionError as error:  # how the parser refuses a malformed declaration
        raise DamagedFileError("it is not valid HTML") from error
    for line, parts in page.sections:
        yield line, re.sub(r"\n\s*\n", "\n\n", printable("".join(parts))).strip(), "prose"


_KINDS = "Markdown, reST, HTML or Python"
_READERS: dict[str, Callable[[str], Iterator[_Section]]] = {
    **dict.fromkeys((".md", ".markdown", ".rst", ".txt"), _markdown_or_rest),
    **dict.fromkeys((".html", ".htm"), _html),
    ".py": _python,
}
