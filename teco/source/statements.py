"""The one analysis of a module's top-level statements: what each of them binds, reads and changes."""

import ast
import re
import symtable
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from teco.source.parsing import by_line, first_line, is_main_block, parse, with_newlines
from teco.source.registrations import as_global, operator_literals, operators_called

Function = ast.FunctionDef | ast.AsyncFunctionDef
AnyDefinition = Function | ast.ClassDef
AnyImport = ast.Import | ast.ImportFrom
_MUTATING = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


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


@dataclass(frozen=True, eq=False)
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
    imports: tuple[Import, ...] = ()  # only of a statement that does nothing else
    # Operators go by their registered names instead of variables. These are spelled by `as_global`.
    registers: frozenset[str] = frozenset()
    calls: frozenset[str] = frozenset()
    lead: str = ""  # the blank lines and comments before it
    text: str = ""  # its lines as written

    @property
    def node(self) -> ast.stmt:
        return self.nodes[0]

    @property
    def is_import(self) -> bool:
        return bool(self.imports)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, AnyDefinition)

    @property
    def is_main_block(self) -> bool:
        return is_main_block(self.node)

    def walk(self) -> Iterator[ast.AST]:
        return (inner for node in self.nodes for inner in ast.walk(node))


def read_statements(source: str) -> list[Statement]:
    lines, operators = with_newlines(source).split("\n"), operators_called(source)
    found: list[Statement] = []
    for nodes in by_line(parse(source).body):
        found.append(analyse(nodes, operators, lines, found[-1].last if found else 0))
    return found


def analyse(
    nodes: Sequence[ast.stmt], operators: Collection[str], lines: Sequence[str] = (), after: int = 0
) -> Statement:
    """`operators` are those that the module calls. Given its `lines`, the text that follows line `after` is kept."""
    first, last = first_line(nodes[0]), nodes[-1].end_lineno or nodes[-1].lineno
    code = "\n".join(map(ast.unparse, nodes))
    bound = [item for node in nodes for item in _bound(node)]
    on_import, later, assigned = {name for name, is_read in bound if is_read}, set[str](), set[str]()
    for table, is_deferred in _tables(symtable.symtable(code, "<statement>", "exec")):
        for symbol in table.get_symbols():
            # A class body falls back on the globals, as in `BLOCK = BLOCK`.
            if symbol.is_referenced() and (symbol.is_global() or not isinstance(table, symtable.Function)):
                (later if is_deferred else on_import).add(symbol.get_name())
            if is_deferred and symbol.is_global() and symbol.is_assigned():
                assigned.add(symbol.get_name())
    uses = on_import | later | assigned
    registers = {as_global(name) for node in nodes for name, _ in operator_literals(node, operators)}
    # A library is shared by all versions of its operators, so `library.impl(...)` is no part of its definition.
    altered = set() if registers else {name for node in nodes for name in _altered_on_import(node)}
    is_import = all(isinstance(node, AnyImport) for node in nodes)
    return Statement(
        tuple(nodes),
        first,
        last,
        code,
        binds=frozenset(name for name, _ in bound),
        alters=frozenset(altered),
        uses=frozenset(uses),
        uses_on_import=frozenset(on_import),
        state=frozenset(assigned | ({name for node in nodes for name in _written(node)} & uses)),
        imports=tuple(item for node in nodes for item in _imports(node)) if is_import else (),
        registers=frozenset(registers),
        calls=frozenset(map(as_global, operators_called(code))),
        lead="".join(f"{line}\n" for line in lines[after : first - 1]),
        text="".join(f"{line}\n" for line in lines[first - 1 : last]),
    )


def root_name(node: ast.expr | None) -> str:
    """The name at the start of `a.b` or `a[0]`, or nothing."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_kernel(node: ast.stmt) -> bool:
    return any(re.match(r"(\w+\.)*jit\b", ast.unparse(item)) for item in getattr(node, "decorator_list", []))


def registering_decorators(node: ast.AST) -> list[ast.expr]:
    """Such as `@op.register_fake`."""
    return [item for item in getattr(node, "decorator_list", ()) if "register" in ast.unparse(item).partition("(")[0]]


def _bound(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each global that it binds, with whether that needs the old value. symtable misses this for `N *= 2`."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name, False
            return
        case ast.Import() | ast.ImportFrom():
            yield from ((item.binds, False) for item in _imports(node) if item.name != "*")
        case ast.AugAssign(target=ast.Name(id=name)) | ast.Name(id=name, ctx=ast.Del()):
            yield name, True
        case ast.Name(id=name, ctx=ast.Store()) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            yield name, False
    for child in node.ifs if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node):
        yield from _bound(child)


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
    if isinstance(node, ast.Attribute | ast.Subscript) and (name := root_name(node)):
        yield name


def _altered_on_import(node: ast.AST) -> Iterator[str]:
    if isinstance(node, AnyDefinition):
        for decorator in registering_decorators(node):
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
