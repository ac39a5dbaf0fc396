import ast
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import libcst as cst

from teco.records.errors import InputError
from teco.source.parsing import parse
from teco.tools.knobs.module import decorator
from teco.tools.knobs.syntax import find_all, last_word, reads, stored

LINE_LENGTH = 100
_BOM = "\ufeff"
Node = ast.expr | ast.stmt | ast.arg


@dataclass(frozen=True)
class _Splice:
    start: int
    end: int
    change: Callable[[str], str]  # given the span's text, with the edits inside it already made


class SourceEditor:
    """Collects edits, addressed by nodes of `parse(source)`, and makes them at once. All other bytes stay."""

    def __init__(self, source: str) -> None:
        self._prefix = _BOM if source.startswith(_BOM) else ""
        self._data = source.removeprefix(_BOM).encode()  # ast counts columns in bytes
        lines = self._data.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, lines))]
        self._newline = "\r\n" if lines and lines[0].endswith(b"\r\n") else "\n"
        self._edits: list[_Splice] = []

    @functools.cached_property
    def lines(self) -> list[str]:
        """Before any edit, and without their endings."""
        return [line.decode() for line in self._data.splitlines()]

    def comments_above(self, line: int) -> list[str]:
        above = map(str.strip, reversed(self.lines[: line - 1]))
        return [*itertools.takewhile(lambda text: text.startswith("#"), above)][::-1]

    def text(self, node: Node) -> str:
        start, end = self._span(node)
        return self._data[start:end].decode()

    def indent(self, node: Node) -> str:
        line = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def replace(self, node: Node, text: str) -> None:
        self.change(node, lambda _: self._with_newlines(text))

    def change(self, node: Node, change: Callable[[str], str]) -> None:
        self._edits.append(_Splice(*self._span(node), change))

    def change_lines(self, node: Node, change: Callable[[str], str]) -> None:
        """For a change that adds or indents lines. It sees `\\n`, whatever the file's line ending is."""
        self.change(node, lambda text: self._with_newlines(change(text.replace("\r\n", "\n"))))

    def insert_above(self, line: int, text: str) -> None:
        """`text` is whole lines, already indented."""
        start = self._line_starts[line - 1]
        unfinished = start > 0 and self._data[start - 1 : start] not in b"\r\n"
        self._edits.append(_Splice(start, start, lambda _: self._with_newlines("\n" * unfinished + text)))

    def insert_above_comments(self, line: int, text: str) -> None:
        self.insert_above(line - len(self.comments_above(line)), text)

    def insert_after(self, statement: ast.stmt, text: str) -> None:
        self.insert_above((statement.end_lineno or 0) + 1, f"{self.indent(statement)}{text}\n")

    def remove_lines(self, node: Node) -> None:
        start, end = self._line_starts[node.lineno - 1], self._line_starts[node.end_lineno or 0]
        self._edits.append(_Splice(start, end, lambda _: ""))

    def owns_its_lines(self, statement: ast.stmt) -> bool:
        start, end = self._span(statement)
        before = self._data[self._line_starts[statement.lineno - 1] : start]
        after = self._data[end : self._line_starts[statement.end_lineno or 0]].strip()
        return not before.strip() and (not after or after.startswith(b"#"))

    def add_keywords(self, call: ast.Call, keywords: Mapping[str, str]) -> None:
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        added = [cst.Arg(cst.parse_expression(value), cst.Name(name), tight) for name, value in keywords.items()]
        self._change_call(call, lambda parsed: functools.reduce(_with_argument, added, parsed))

    def with_unpacked(self, call: ast.Call, value: str, replacing: Collection[str] = ()) -> None:
        """Adds `**value`, in place of the keywords that it holds."""

        def change(parsed: cst.Call) -> cst.Call:
            extended = _with_argument(parsed, cst.Arg(cst.parse_expression(value), star="**"))
            kept = [each for each in extended.args if not (each.keyword and each.keyword.value in replacing)]
            return extended.with_changes(args=kept)

        self._change_call(call, change)

    def add_optional_parameter(self, function: ast.FunctionDef, name: str) -> None:
        given = function.args
        if given.kwarg or given.vararg or given.kwonlyargs or not given.args:
            raise InputError(f"{function.name} cannot take another parameter")
        self.add_parameters(function, [f"{name}=None"])

    def add_parameters(self, function: ast.FunctionDef, texts: Sequence[str]) -> None:
        """At the end, each on a line of its own if the last one has one."""
        last = function.args.args[-1]
        alone = len(self.indent(last)) == last.col_offset
        separator = f",{self._newline}{self.indent(last)}" if alone else ", "
        end = function.args.defaults[-1] if function.args.defaults else last
        rest = self._data[self._span(end)[1] : self._line_starts[end.end_lineno or 0]].lstrip()
        if alone and rest.removeprefix(b",").lstrip().startswith(b"#"):  # the comment stays with its parameter
            self.change(end, lambda old: old if rest.startswith(b",") else f"{old},")
            self.insert_above((end.end_lineno or 0) + 1, "".join(f"{self.indent(last)}{text},\n" for text in texts))
        else:
            self.change(end, lambda old: separator.join([old, *texts]))

    def result(self) -> str:
        # Insertions first, then outer edits before those inside them.
        edits = sorted(self._edits, key=lambda edit: (edit.start, edit.start != edit.end, -edit.end))
        return self._prefix + self._render(0, len(self._data), edits)

    def _change_call(self, call: ast.Call, change: Callable[[cst.Call], cst.Call]) -> None:
        def changed(text: str) -> str:
            parsed = cst.ensure_type(cst.parse_expression(text), cst.Call)
            return cst.Module([], default_newline=self._newline).code_for_node(change(parsed))

        self.change(call, changed)

    def _render(self, start: int, end: int, edits: list[_Splice]) -> str:
        pieces = []
        while edits:
            edit = edits[0]
            inside = [other for other in edits[1:] if other.start < edit.end]
            pieces += [self._data[start : edit.start].decode()]
            pieces += [edit.change(self._render(edit.start, edit.end, inside))]
            start, edits = edit.end, edits[1 + len(inside) :]
        return "".join(pieces) + self._data[start:end].decode()

    def _span(self, node: Node) -> tuple[int, int]:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return start, self._line_starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)

    def _with_newlines(self, text: str) -> str:
        return text.replace("\r\n", "\n").replace("\n", self._newline)


def _with_argument(call: cst.Call, new: cst.Arg) -> cst.Call:
    tight = cst.SimpleWhitespace("")
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    before = others[-1].comma if others else None
    gap = before.whitespace_after if isinstance(before, cst.Comma) else call.whitespace_before_args
    comma = last.comma if isinstance(last.comma, cst.Comma) else None
    tail = comma.whitespace_after if comma else last.whitespace_after_arg
    separator: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if isinstance(gap, cst.ParenthesizedWhitespace):
        # One argument a line. A comment after the old last argument stays with it.
        separator = gap.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        if isinstance(tail, cst.ParenthesizedWhitespace):
            separator = separator.with_changes(first_line=tail.first_line)
            tail = tail.with_changes(first_line=cst.TrailingWhitespace())
    last = last.with_changes(comma=cst.Comma(whitespace_after=separator), whitespace_after_arg=tight)
    if comma:
        new = new.with_changes(comma=cst.Comma(whitespace_after=tail))
    else:
        new = new.with_changes(whitespace_after_arg=tail)
    return call.with_changes(args=[*others, last, new])


def only_assigns(statement: ast.stmt, variables: set[str]) -> bool:
    """Whether it is an assignment to these, or an if/elif chain that holds nothing else."""
    if isinstance(statement, ast.If):
        return all(only_assigns(inner, variables) for inner in statement.body + statement.orelse)
    return isinstance(statement, ast.Assign) and all(
        isinstance(target, ast.Name) and target.id in variables for target in statement.targets
    )


def drop_unused(before: ast.Module, source: str) -> str:
    """Removes the assignments to local variables whose last reader an edit took away.

    In a kernel that goes for every block, and for what only those assignments read.
    """
    editor, tree = SourceEditor(source), parse(source)
    old, new = find_all(before, ast.FunctionDef), find_all(tree, ast.FunctionDef)
    added = {function.name for function in new} - {function.name for function in old}
    new = [function for function in new if function.name not in added]
    if [function.name for function in old] != [function.name for function in new]:
        return source
    for was, function in zip(old, new, strict=True):
        dead = _dead_in_kernel(was, function) if decorator(function, "jit") else _dead_in_host(was, function)
        for statements in (each for each in dead if all(map(editor.owns_its_lines, each))):
            for statement in statements:
                editor.remove_lines(statement)
    return editor.result()


def _dead_in_host(was: ast.FunctionDef, function: ast.FunctionDef) -> list[list[ast.stmt]]:
    variables = (_read(was) - _read(function)) & set(stored(function))
    return [[statement for statement in function.body if only_assigns(statement, {name})] for name in variables]


def _dead_in_kernel(was: ast.FunctionDef, kernel: ast.FunctionDef) -> list[list[ast.stmt]]:
    dead: list[ast.stmt] = []
    once_read = _read(was) - {name for each in find_all(kernel, ast.AugAssign) for name in stored(each)}
    while True:
        gone = {node for statement in dead for node in ast.walk(statement)}
        unread = once_read - {name.id for name in reads(kernel) if name not in gone}
        blocks = [getattr(node, arm, []) for node in ast.walk(kernel) for arm in ("body", "orelse") if node not in gone]
        alive = [[each for each in block if each not in gone] for block in blocks if isinstance(block, list)]
        more = (each for block in alive if block[1:] for each in block if only_assigns(each, unread) and _is_pure(each))
        if (statement := next(more, None)) is None:
            return [[each] for each in dead]
        dead.append(statement)


def _is_pure(statement: ast.stmt) -> bool:
    """A function of the user's may store."""
    callees = [call.func for call in find_all(statement, ast.Call)]
    tritons = (ast.unparse(each).startswith("tl.") or last_word(each) == "to" for each in callees)
    return all(tritons) and not any(last_word(each).startswith("atomic_") for each in callees)


def _read(function: ast.FunctionDef) -> set[str]:
    return {name.id for name in reads(function)}
