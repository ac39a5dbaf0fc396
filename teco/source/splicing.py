"""Replaces stretches of source text that `ast` has located, and leaves every other byte alone."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple


def split_lines(text: str) -> list[str]:
    """Lines with their ends, counted as Python counts them: a form feed ends none."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


class Edit(NamedTuple):
    """Replaces a stretch of text. As in ast, lines count from 1, and columns are in bytes."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


def span_of(node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or node.lineno, node.end_col_offset or 0)


def edited(lines: list[str], edits: Iterable[Edit]) -> list[str]:
    """Each item keeps its line's index, though it may come to hold several lines, or none."""
    data = [*(line.encode() for line in lines), b""]
    for (first, start), (last, end), text in sorted(edits, reverse=True):
        head, tail = data[first - 1][:start], data[last - 1][end:]
        data[first - 1 : last] = [b""] * (last - first) + [tail]
        data[first - 1] = head + text.encode() + data[first - 1]
    return [line.decode() for line in data[:-1]]


def spliced(text: str, edits: Iterable[Edit]) -> str:
    return "".join(edited(split_lines(text), edits))
