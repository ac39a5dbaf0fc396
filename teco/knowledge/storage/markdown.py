"""Markdown files with YAML front matter.

python-frontmatter's handler splits and parses them. Its `loads` and `dumps` would change blank lines, line endings,
comments and key order, so changes are spliced into the original text, and all else stays byte for byte.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from frontmatter.default_handlers import YAMLHandler

from teco.knowledge.storage.files import DamagedFileError, check_format, read_text, readable, to_bytes

LIMIT_MB = 1
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# The default delimiter misses a byte order mark, a lone CR and a closing `...`, and swallows blank lines of the body.
_DELIMITER = re.compile(r"\A\ufeff?\s*---[ \t]*(?:\r\n|\r|\n)|(?<=[\r\n])(?:---|\.\.\.)[ \t]*(?:\r\n|\r|\n|\Z)")
_HANDLER = YAMLHandler(_DELIMITER)
_KEY = re.compile(r"""["']?([^-\s"'#,\[\]{}].*?)["']?[ \t]*:(?:\s|\Z)""")
_NO_BREAK_SPACE = re.compile("[\xa0\udca0]")  # as a character or a lone byte; YAML takes neither for a space
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass(frozen=True)
class MarkdownFile:
    """A Markdown file in parts that join to its exact bytes: opening, header, closing and body."""

    body: str
    header: str = ""
    opening: str = "---\n"
    closing: str = "---\n"
    newline: str = "\n"
    encoding: str = "utf-8"

    @classmethod
    def read(cls, path: Path) -> "MarkdownFile":
        text, encoding = read_text(path, LIMIT_MB)
        if not _HANDLER.detect(text):
            mark = "\ufeff" if text.startswith("\ufeff") else ""
            newline = "\r\n" if "\r\n" in text else "\n"
            return cls(text[len(mark) :], "", f"{mark}---{newline}", f"---{newline}", newline, encoding)
        try:
            header, body = _HANDLER.split(text)
        except ValueError:
            raise DamagedFileError("the front matter has no closing `---` line") from None
        opening, closing, *_ = _DELIMITER.findall(text)
        # A later format may be laid out in any way, so its version is looked for before all else.
        for version in re.findall(r"(?im)^format_version *: *[\"']?([0-9]+)", readable(header)):
            check_format(path, version)
        return cls(body, header, opening, closing, opening.rpartition("-")[2].lstrip(" \t"), encoding)

    def fields(self, *, strict: bool = True) -> dict[str, Any]:
        """The front matter, with every scalar as text, since YAML would read Triton 3.10 as 3.1.

        Git's union merge repeats keys. Their lists are joined, and if `strict`, their values must agree.
        """
        try:
            header = readable(_NO_BREAK_SPACE.sub(" ", self.header))
            fields = _HANDLER.load(header, Loader=functools.partial(_TextLoader, strict=strict))
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            line = f" at line {mark.line + len(_LINE.findall(self.opening)) + 1}" if mark else ""
            raise DamagedFileError(f"the front matter is not YAML{line}: {error.problem}") from error
        except (yaml.YAMLError, RecursionError) as error:
            raise DamagedFileError(f"the front matter is not YAML: {error}") from error
        if not isinstance(fields, dict):
            raise DamagedFileError("the front matter must be lines of `key: value`")
        return fields

    def updated(self, values: Mapping[str, Any]) -> "MarkdownFile":
        """With these keys set. Other keys, comments and the body are kept."""
        lines: list[str] = []
        pending = dict(values)
        skipping = False
        for line in self._header_lines():
            if key := _KEY.match(line):
                name = _normal_key(key[1])
                skipping = name in values
                if name in pending:
                    lines += _yaml_lines(name, pending.pop(name), self.newline)
            if not skipping or line.startswith("#"):
                lines.append(line)
        for name, value in pending.items():
            lines += _yaml_lines(name, value, self.newline)
        return replace(self, header="".join(lines))

    def to_bytes(self) -> bytes:
        return to_bytes(self.opening + self.header + self.closing + self.body, self.encoding)

    def _header_lines(self) -> list[str]:
        lines = _LINE.findall(self.header)
        first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
        if first and not _KEY.match(first):  # indented, or all in braces: it has to be written out again
            fields = self.fields(strict=False)
            return [line for name, value in fields.items() for line in _yaml_lines(name, value, self.newline)]
        return lines


class _TextLoader(_LOADER):  # type: ignore[misc, valid-type]
    """The YAML loader behind `MarkdownFile.fields`. It reads events, so that it can refuse aliases."""

    def __init__(self, header: str, strict: bool) -> None:
        super().__init__(header)
        self._strict = strict

    def get_single_data(self) -> Any:
        events = iter(self.get_event, None)
        start = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        data = _value(start, events, self._strict) if start else {}
        list(events)  # a syntax error may follow
        return data


def _normal_key(key: str) -> str:
    return re.sub(r"[ -]", "_", key.casefold())


def _value(event: yaml.Event, events: Iterator[yaml.Event], strict: bool) -> Any:
    if isinstance(event, yaml.ScalarEvent):
        return None if not event.style and event.value in ("", "~", "null", "Null", "NULL") else event.value
    if isinstance(event, yaml.AliasEvent):
        raise DamagedFileError("the front matter uses a YAML alias; write the value out")
    items = []
    while not isinstance(inner := next(events), yaml.CollectionEndEvent):
        items.append(_value(inner, events, strict))
    if isinstance(event, yaml.SequenceStartEvent):
        return [item for item in items if item is not None]
    mapping: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        name = _normal_key(str(key))
        earlier = mapping.get(name)
        if isinstance(earlier, list) and isinstance(value, list):
            value = earlier + [item for item in value if item not in earlier]
        elif strict and earlier is not None and value not in (None, earlier):
            raise DamagedFileError(f"`{name}` is given twice, as after a merge conflict; keep one")
        if value is not None:
            mapping[name] = value
    return mapping


def _yaml_lines(name: str, value: Any, newline: str) -> list[str]:
    """One line for each value or record, so that the union of two versions is still YAML."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [f"{name}:{newline}", *(f"- {_flow_yaml(item)}{newline}" for item in value)]
    return [f"{name}: {_flow_yaml(value)}{newline}"]


def _flow_yaml(value: Any) -> str:
    def dump(**style: Any) -> str:
        options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 2**30, **style}
        text: str = yaml.dump([value], Dumper=_DUMPER, **options)
        return text.strip()[1:-1]

    # ASCII is right in a file of any encoding. Only double quotes keep line breaks within one line.
    text = dump()
    return dump(default_style='"') if "\n" in text else text
