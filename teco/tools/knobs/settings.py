"""The edits that give knobs their values."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from teco.tools.knobs.edits import LINE_LENGTH, SourceEditor


@dataclass(frozen=True)
class Setting:
    """One edit that gives a knob its value."""

    node: ast.expr | ast.stmt
    how: Literal["replace", "cap", "scale", "heuristic", "assign_after", "assign_before"]
    variable: str = ""
    supersedes: tuple[ast.stmt, ...] = ()  # assignments that would be left without effect
    key: str = ""  # the value goes into a copy of the dict, under this key: the dict itself may be cached or shared
    overrides_caller: bool = False  # the variable is a required argument of the target
    in_brackets: bool = False  # a product in this place needs them

    def scaled(self, text: str, factor: str) -> str:
        return f"({text} * {factor})" if self.in_brackets else f"{text} * {factor}"


def write(editor: SourceEditor, values: Mapping[Setting, int]) -> None:
    """The entries for one dict go into one copy of it."""
    entries: dict[Setting, list[str]] = {}
    for setting, value in values.items():
        if setting.key:
            entries.setdefault(replace(setting, key=""), []).append(f'"{setting.key}": {value}')
        else:
            _put(editor, setting, str(value))
    for setting, added in entries.items():
        _put(editor, setting, _overridden(editor, setting, added))


def _put(editor: SourceEditor, setting: Setting, value: str) -> None:
    node = setting.node
    if setting.how == "replace":
        editor.replace(node, value)
    elif setting.how == "cap":
        editor.change(node, lambda size: f"min({size}, {value})")
    elif setting.how == "scale":
        editor.change(node, lambda count: count if value == "1" else setting.scaled(count, value))
    elif setting.how == "heuristic":
        editor.replace(node, f"lambda args: {value}")
    elif setting.supersedes:
        for statement in setting.supersedes[:-1]:
            editor.remove_lines(statement)
        editor.replace(node, f"{setting.variable} = {value}")
    else:
        line = node.lineno if setting.how == "assign_before" else (node.end_lineno or 0) + 1
        comment = "  # tuned, in place of the caller's" if setting.overrides_caller else ""
        editor.insert_above(line, f"{editor.indent(node)}{setting.variable} = {value}{comment}\n")


def _overridden(editor: SourceEditor, setting: Setting, entries: list[str]) -> str:
    original = setting.variable or editor.text(setting.node)
    loose = isinstance(setting.node, ast.IfExp | ast.BoolOp | ast.NamedExpr)
    items = [f"**({original})" if loose else f"**{original}", *entries]
    line, indent = f"{{{', '.join(items)}}}", editor.indent(setting.node)
    if setting.node.col_offset + len(setting.variable) + len(line) < LINE_LENGTH:
        return line
    return "{\n" + "".join(f"{indent}    {item},\n" for item in items) + f"{indent}}}"
