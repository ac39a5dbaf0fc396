"""Makes untrusted text safe to print in a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text without escape codes or other control characters, but for tabs and newlines."""
    return _CONTROL.sub("", text)


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def gist(text: str, limit: int = 200) -> str:
    """The first line and the last, since a compiler quotes the source and only then complains."""
    lines = text.strip().splitlines()
    return one_line(f"{lines[0]} ... {lines[-1]}" if len(lines) > 2 else text, limit)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
