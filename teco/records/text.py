"""Makes untrusted text safe for a terminal, a report or a source file."""

import re

_HIDDEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff"  # control characters, and halves of surrogate pairs
    r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f"  # marks that break or reorder a line
    r"\u200b\u2060-\u2064\ufeff\U000e0000-\U000e007f]"  # characters of no width
)


def printable(text: str) -> str:
    """The text without control, bidirectional or invisible characters, but for tabs and newlines."""
    return _HIDDEN.sub("", text)


def visible(text: str) -> str:
    """The text with those characters written as escape sequences, for a reviewer."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def gist(text: str, limit: int = 200) -> str:
    """The first line and the last, since a compiler quotes the source and only then complains."""
    lines = text.strip().splitlines()
    return one_line(f"{lines[0]} ... {lines[-1]}" if len(lines) > 2 else text, limit)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
