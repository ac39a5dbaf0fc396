"""Writes untrusted text into Markdown, so that it cannot become markup, a link or a mention."""

import itertools
import re
from collections.abc import Sequence

from teco.records.text import counted, one_line, visible

_MOST_ROWS, _LONGEST_ITEM, _LONGEST_CELL = 200, 600, 120
_PLAIN_WORD = re.compile(r"""[("']*(\$?\d+([.,]\d+)*x?|[^\W_]+([-'][^\W_]+)*|`[\w.]+`)[)"',.;:%]*""")


def table(headers: Sequence[str], numeric: Sequence[int], rows: Sequence[Sequence[str]]) -> str:
    rule = ["--:" if index in numeric else "---" for index in range(len(headers))]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows[:_MOST_ROWS]))
    return lines + f"\n\nAnd {counted(len(rows) - _MOST_ROWS, 'more row')}." * (len(rows) > _MOST_ROWS)


def prose(text: str, limit: int = _LONGEST_ITEM) -> str:
    """Plain words stay, and all else becomes code. Backslashes would not stop a link or a mention."""
    words = one_line(visible(text), limit).split()
    plain = [bool(_PLAIN_WORD.fullmatch(word)) for word in words]
    if words and re.fullmatch(r"\d+[.)]", words[0]):  # it would start a list
        plain[0] = False
    runs = itertools.groupby(zip(plain, words, strict=True), key=lambda pair: pair[0])
    texts = [(is_plain, " ".join(word for _, word in run)) for is_plain, run in runs]
    return " ".join(text if is_plain else code_span(text, _LONGEST_ITEM) for is_plain, text in texts)


def cell(text: str) -> str:
    return code_span(text).replace("|", "\\|")


def code_span(text: str, limit: int = _LONGEST_CELL) -> str:
    line = one_line(visible(text), limit)
    ticks, padding = "`" * (_longest_backticks(line) + 1), " " * ("`" in line)
    return f"{ticks}{padding}{line}{padding}{ticks}" if line else ""


def diff_block(diff: str) -> str:
    return code_block(visible(diff), "diff")


def code_block(code: str, language: str) -> str:
    fence = "`" * max(3, _longest_backticks(code) + 1)
    return f"{fence}{language}\n{code}\n{fence}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
