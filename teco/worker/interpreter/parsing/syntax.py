"""Parses the pieces of one line of IR: types, attributes and locations."""

import re
from functools import lru_cache

from teco.records.kernel import Location
from teco.worker.interpreter.parsing.nodes import Type

STRING = r'"(?:[^"\\]|\\.)*"'
_SHAPED = re.compile(r"((?:\d+x)*)(.*)", re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_FILE_LINE = re.compile(rf"({STRING}):(\d+)(?::(\d+))?")
_FRAME = re.compile(rf"#loc\d*|{STRING}(?::\d+){{0,2}}")
_LIBRARY = re.compile(r"[/\\]triton[/\\]language[/\\]")


@lru_cache(maxsize=16)
def _scanner(separator: str) -> re.Pattern[str]:
    return re.compile(rf"({re.escape(separator)})|{STRING}|->|([(\[{{<])|([)\]}}>])")


def split_outside_brackets(text: str, separator: str) -> list[str]:
    if separator not in text:
        return [text.strip()] if text.strip() else []
    parts, depth, start = [], 0, 0
    for match in _scanner(separator).finditer(text):
        if match.lastindex == 2:
            depth += 1
        elif match.lastindex == 3:
            depth -= 1
        elif match.lastindex == 1 and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def closing_bracket(text: str, opening: int) -> int:
    depth = 0
    for match in _scanner("\0").finditer(text, opening):
        depth += (match.lastindex == 2) - (match.lastindex == 3)
        if depth == 0:
            return match.start()
    raise ValueError("unbalanced brackets")


def unquote(text: str) -> str:
    if not text.startswith('"'):
        return text

    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(unescape, text[1:-1].encode()).decode(errors="replace")


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    head, bracket, inner = text.partition("<")
    kind = head.rpartition(".")[2]
    if not bracket or kind not in ("tensor", "memdesc", "ptr", "tensordesc", ""):
        return Type(text)
    first, *rest = split_outside_brackets(inner[:-1], ",")
    is_block = first[:1].isdigit()
    if not kind and is_block:  # a descriptor's type may be printed without its name
        kind = "tensordesc"
    if kind in ("ptr", "") or first.startswith("tensor<"):
        target = parse_type(first)
        if not target.shape:
            return Type("i64" if target.is_pointer else target.element, is_pointer=True)
        container = "tensordesc" if kind == "tensordesc" else "blockptr"
        return Type(target.element, target.shape, False, target.encoding, container)
    match = _SHAPED.match(first)
    assert match
    element = parse_type(match[2])
    shape = tuple(int(size) for size in match[1].split("x")[:-1])
    return Type(element.element, shape, element.is_pointer, "".join(rest[:1]), "" if kind == "tensor" else kind)


@lru_cache(maxsize=4096)
def parse_types(text: str) -> tuple[Type, ...]:
    """A list of types, with or without parentheses."""
    if text.startswith("("):
        text = text[1 : closing_bracket(text, 0)]
    return tuple(parse_type(part) for part in split_outside_brackets(text, ","))


def parse_attributes(text: str) -> dict[str, str]:
    """The inside of a `{key = value : type, flag}` dictionary."""
    attributes = {}
    for entry in split_outside_brackets(text, ","):
        key, _, value = entry.partition(" = ")
        attributes[unquote(key)] = unquote(split_outside_brackets(value, " : ")[0]) if value else "true"
    return attributes


def integers(text: str) -> tuple[int, ...]:
    """The numbers of an attribute such as `array<i32: 1, 0>` or `[16, 8]`."""
    return tuple(int(number) for number in re.findall(r"(?<![\w-])-?\d+", text))


class Locations:
    """Resolves `loc(...)` expressions through their aliases."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases
        self._frames: dict[str, tuple[tuple[Location, int], ...]] = {}

    def resolve(self, text: str) -> Location | None:
        return self.resolve_fully(text)[0]

    def resolve_fully(self, text: str) -> tuple[Location | None, int, bool]:
        """The innermost frame outside Triton's library, its column, and whether a frame of the library lies within."""
        frames = self._stack(text)
        for depth, (frame, column) in enumerate(frames):
            if not _LIBRARY.search(frame.file):
                return frame, column, depth > 0
        return frames[-1][0] if frames else None, 0, True

    def _stack(self, text: str) -> tuple[tuple[Location, int], ...]:
        if text not in self._frames:
            frames: list[tuple[Location, int]] = []
            for token in _FRAME.findall(text):
                if token.startswith("#"):
                    frames += self._stack(self._aliases.get(token, ""))
                elif match := _FILE_LINE.fullmatch(token):
                    frames.append((Location(unquote(match[1]), int(match[2])), int(match[3] or 0)))
            self._frames[text] = tuple(frames)
        return self._frames[text]
