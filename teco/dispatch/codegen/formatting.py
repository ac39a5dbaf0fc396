"""Line wrapping and indentation for generated code."""

import textwrap
from collections.abc import Sequence

from teco.records.text import one_line

WIDTH = 100


def indent(text: str, levels: int = 1) -> str:
    return textwrap.indent(text, "    " * levels)


def comment(text: str, hanging: str = "") -> str:
    """Untrusted text as wrapped comment lines, from which it cannot escape into code."""
    line = "".join(character for character in one_line(text, 600) if character.isprintable())
    return "\n".join(textwrap.wrap(line, WIDTH, initial_indent="# ", subsequent_indent="# " + hanging))


def banner(title: str) -> str:
    return (comment(one_line(title, WIDTH - 10)) + " ").ljust(WIDTH, "-")


def bracketed(opening: str, items: Sequence[str], closing: str, depth: int = 0) -> str:
    """A list in brackets: on one line if it fits at indentation level `depth`, otherwise wrapped."""
    room, joined = WIDTH - 4 * depth, ", ".join(items)
    if len(opening + joined + closing) <= room:
        return opening + joined + closing
    body = joined if len(joined) + 4 <= room else "\n".join(f"{item}," for item in items)
    return f"{opening}\n{indent(body)}\n{closing}"


def conjunction(opening: str, tests: Sequence[str], closing: str = "", depth: int = 1) -> str:
    line = f"{opening} {' and '.join(tests) or 'True'}{closing}"
    if len(line) <= WIDTH - 4 * depth and "\n" not in line:
        return line
    body = "\nand ".join(tests)
    return f"{opening} (\n{indent(body)}\n){closing}"
