"""A module as its top-level statements, and what each of them defines and needs. Nothing is run."""

import ast
import hashlib
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from teco.records.errors import InputError
from teco.source.parsing import by_line, first_line, is_main_block, parse
from teco.source.parsing import with_newlines as with_newlines
from teco.source.registrations import as_global, operator_literals, operators_called

Function = ast.FunctionDef | ast.AsyncFunctionDef
_MUTATING = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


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


@dataclass(frozen=True)
class Import:
    """One name of an import statement."""

    module: str | None  # None for `import name`
    name: str
    alias: str | None

    @property
    def binds(self) -> str:
        return self.alias or self.name.partition(".")[0]

    @property
    def meaning(self) -> str:
        return f"{self.module}:{self.name}" if self.module else self.name if self.alias else self.binds

    def code(self, name: str | None = None) -> str:
        """The statement, binding `name` if that is given."""
        alias = self.alias if name in (None, self.binds) else name
        if self.module:
            return f"from {self.module} import {self.name}" + (f" as {alias}" if alias else "")
        return f"import {self.meaning} as {alias}" if alias else f"import {self.name}"


@dataclass(frozen=True)
class Statement:
    """One top-level statement, or several that share a line."""

    nodes: tuple[ast.stmt, ...]
    first: int  # line numbers, from 1, decorators included
    last: int
    code: str  # without comments or layout
    binds: frozenset[str] = frozenset()
    alters: frozenset[str] = frozenset()  # objects that it changes as the module loads: `configs.append(...)`
    uses: frozenset[str] = frozenset()
    uses_on_import: frozenset[str] = frozenset()
    state: frozenset[str] = frozenset()  # globals that its functions write
    imports: tuple[Import, ...] = ()
    # Operators go by their registered names instead of variables. These are spelled by `as_global`.
    registers: frozenset[str] = frozenset()
    calls: frozenset[str] = frozenset()


class Definitions:
    def __init__(self, source: str, label: str) -> None:
        try:
            body = [node for node in parse(source).body if not is_main_block(node)]
            operators = operators_called(source)
            self.statements = [_statement(nodes, operators) for nodes in by_line(body)]
        except (SyntaxError, ValueError, RecursionError) as error:
            raise InputError(f"{label} is not valid Python: {error}") from error
        self.source = source
        self.imports = [item for statement in self.statements for item in statement.imports]
        self.imported = {item.binds for item in self.imports}
        self.names = self.imported.union(*(statement.binds | statement.registers for statement in self.statements))
        self._defining: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.binds | statement.registers | (statement.alters & (self.names - self.imported)):
                self._defining.setdefault(name, []).append(statement)

    def defining(self, names: Iterable[str]) -> list[Statement]:
        """The statements, imports aside, that make these names what they are, in the file's order."""
        found = {statement.first: statement for name in names for statement in self._defining.get(name, ())}
        return [found[line] for line in sorted(found)]

    def effects(self) -> list[Statement]:
        """Statements that define nothing, such as `triton.set_allocator(...)`."""
        defining = {statement.first for statement in self.defining(self.names)}
        return [s for s in self.statements if s.first not in defining and s.uses and not s.imports]

    def closure(self, names: Iterable[str]) -> set[str]:
        """These names, and every name of the module that they need."""
        found: set[str] = set()
        pending = set(names) & self.names
        while pending:
            found |= pending
            needs = (s.uses | s.calls | s.binds | s.registers for s in self.defining(pending))
            pending = (set().union(*needs) & self.names) - found
        return found

    def fingerprint(self, name: str) -> str:
        """Equal in two modules exactly if the name and all that it needs are written the same in both."""
        closure = self.closure([name])
        parts = [
            (
                member,
                sorted({item.meaning for item in self.imports if item.binds == member}),
                [statement.code for statement in self.defining([member])],
            )
            for member in sorted(closure)
        ]
        return hashlib.sha256(ascii((name, parts)).encode()).hexdigest()

    def function(self, name: str) -> Function | None:
        """The `def` that a name is, following plain aliases."""
        seen = set()
        while name not in seen:
            seen.add(name)
            bindings = [statement for statement in self.defining([name]) if name in statement.binds]
            node = bindings[-1].nodes[-1] if bindings else None
            if isinstance(node, Function):
                return node
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
                name = node.value.id
        return None


def _statement(nodes: list[ast.stmt], operators: set[str]) -> Statement:
    first, last = first_line(nodes[0]), nodes[-1].end_lineno or nodes[-1].lineno
    code = "\n".join(map(ast.unparse, nodes))
    if all(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
        imports = tuple(item for node in nodes for item in _imports(node))
        return Statement(tuple(nodes), first, last, code, imports=imports)
    top = symtable.symtable(code, "<statement>", "exec")
    symbols = [(symbol, deferred) for table, deferred in _tables(top) for symbol in table.get_symbols()]
    shared = [(symbol, deferred) for symbol, deferred in symbols if symbol.is_global()]
    binds = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    assigned = {symbol.get_name() for symbol, deferred in shared if deferred and symbol.is_assigned()}
    uses = {symbol.get_name() for symbol, _ in shared if symbol.is_referenced()} | assigned
    early = {symbol.get_name() for symbol, deferred in shared if symbol.is_referenced() and not deferred}
    registers = {as_global(name) for node in nodes for name, _ in operator_literals(node, operators)}
    # A library is shared by all versions of its operators, so `library.impl(...)` is no part of its definition.
    altered = set() if registers else {name for node in nodes for name in _altered_on_import(node)}
    if (registers or altered) and isinstance(nodes[0], Function):
        binds.discard("_")  # the usual name of a fake, which ties it to no other
    written = assigned | ({name for node in nodes for name in _written(node)} & uses)
    return Statement(
        tuple(nodes),
        first,
        last,
        code,
        frozenset(binds),
        frozenset(altered),
        frozenset(uses),
        frozenset(early),
        frozenset(written),
        registers=frozenset(registers),
        calls=frozenset(map(as_global, operators_called(code))),
    )


def _tables(table: symtable.SymbolTable, deferred: bool = False) -> Iterator[tuple[symtable.SymbolTable, bool]]:
    """Each scope, with whether it runs only when it is called."""
    yield table, deferred
    for child in table.get_children():
        inline = child.get_name() in ("listcomp", "setcomp", "dictcomp", "genexpr")
        yield from _tables(child, deferred or (isinstance(child, symtable.Function) and not inline))


def _imports(node: ast.stmt) -> Iterator[Import]:
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield from (Import(module, alias.name, alias.asname) for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (Import(None, alias.name, alias.asname) for alias in node.names)


def _owner(node: ast.expr) -> Iterator[str]:
    """The name at the start of `a.b`, `a[0]` or `a.b(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Attribute | ast.Subscript):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id


def _altered_on_import(node: ast.AST) -> Iterator[str]:
    if isinstance(node, Function | ast.ClassDef):
        for decorator in node.decorator_list:  # `@op.register_fake`
            if "register" in ast.unparse(decorator).partition("(")[0]:
                yield from _owner(decorator)
        return
    if isinstance(node, ast.Expr):
        yield from _owner(node.value)
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield from _owner(node)
    for child in ast.iter_child_nodes(node):
        yield from _altered_on_import(child)


def _written(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute | ast.Subscript) and (
            isinstance(inner.ctx, ast.Store) or getattr(inner, "attr", "") in _MUTATING
        ):
            yield from _owner(inner)
