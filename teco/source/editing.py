"""Edits to a Python module's text. Whatever an edit does not name keeps its comments and format."""

import ast
import difflib
import re
import textwrap
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from teco.records.errors import TecoError
from teco.records.workload import SPEC_NAMES
from teco.source.parsing import by_line, first_line, is_main_block, parse, with_newlines

# The parser's remarks on foreign text are not for the user, and catch_warnings is unsafe in threads.
warnings.filterwarnings("ignore", module="<unknown>")

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


class EditError(TecoError):
    """The edit cannot be applied. The message tells its author what to change."""


@dataclass(frozen=True)
class EditedStatement:
    """A top-level statement, or several that share a line."""

    lead: str  # the blank lines and comments before it
    text: str
    node: ast.stmt  # the first
    binds: frozenset[str]
    uses: frozenset[str]

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, _IMPORTS)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def is_main_block(self) -> bool:
        return is_main_block(self.node)


def statements(source: str) -> list[EditedStatement]:
    return _split(source)[0]


def replace_text(source: str, old: str, new: str) -> str:
    """Replaces the one place where `old` stands. Blank lines and trailing spaces need not match."""
    old, new = with_newlines(old), with_newlines(new)
    if not old.strip():
        raise EditError("the old text is empty")
    places = [match.span() for match in re.finditer(re.escape(old), source)]
    if not places:
        lines = [re.escape(line.rstrip()) for line in old.split("\n") if line.strip()]
        places = [match.span() for match in re.finditer(r"(?:[ \t]*\n)+".join(lines), source)]
        new = new.strip("\n")
    if not places:
        raise EditError(f"the old text is not in the module{_nearest_line(source, old)}")
    if len(places) > 1:
        raise EditError(f"the old text stands in {len(places)} places; add neighbouring lines to pick one")
    start, end = places[0]
    return source[:start] + new + source[end:]


def replace_definitions(source: str, code: str) -> str:
    """Puts each top-level statement of `code` in place of its namesake, and adds those that have none."""
    module, tail = _split(source)
    replacements: dict[int, str] = {}
    before = [""] * (len(module) + 1)
    after_imports = next((at for at, old in enumerate(module) if not _is_preamble(old)), len(module))
    known = {ast.dump(old.node) for old in module}
    imports = ""
    # Backwards, so that what is added lands ahead of every later statement of `code` that may need it.
    anchor = len(module)
    for new in reversed(statements(textwrap.dedent(with_newlines(code)))):
        namesakes = [at for at, old in enumerate(module) if new.binds and old.binds == new.binds]
        if new.is_import:
            imports = imports if ast.dump(new.node) in known else new.text + imports
        elif namesakes:
            replacements.setdefault(namesakes[-1], new.text)
            anchor = min(anchor, namesakes[-1])
        elif not (ast.dump(new.node) in known or new.is_main_block or _is_preamble(new)):
            _refuse_method(module, new)
            before[anchor] = f"\n\n{new.lead.lstrip()}{new.text}{before[anchor]}"
    parts = []
    for at, old in enumerate(module):
        lead = "\n\n" + old.lead.lstrip("\n") if before[at] else old.lead
        parts.append(before[at] + lead + replacements.get(at, old.text))
    parts.insert(after_imports, imports)
    return "".join(parts) + before[-1] + tail


@dataclass(frozen=True)
class Excerpt:
    """A module without its spec and tests, which cost tokens and invite overfitting in a prompt."""

    text: str
    _omitted: tuple[EditedStatement, ...] = ()
    _imports: tuple[EditedStatement, ...] = ()  # those that the omitted statements use

    @classmethod
    def of(cls, source: str, entry_points: Collection[str]) -> "Excerpt":
        try:
            module, tail = _split(source)
        except EditError:
            return cls(source)
        roots = {name.partition(".")[0] for name in entry_points}
        harness = _reach(module, (at for at, statement in enumerate(module) if _is_harness(statement)))
        kept = _reach(
            module,
            (at for at, each in enumerate(module) if at not in harness or each.binds & roots or each.is_import),
        )
        omitted = tuple(statement for at, statement in enumerate(module) if at not in kept)
        needed = {name for statement in omitted for name in statement.uses}
        text = "".join(_tight(module[at].lead) + module[at].text for at in sorted(kept)) + _tight(tail)
        imports = tuple(each for each in module if each.is_import and each.binds & needed)
        return cls(text.strip("\n") + "\n", omitted, imports)

    def restore(self, edited: str) -> str:
        """The whole module again. What was left out goes last, so line numbers are those of `edited`."""
        edited = with_newlines(edited).rstrip("\n") + "\n"
        try:
            present = statements(edited)
        except EditError:
            return edited
        bound = {name for statement in present for name in statement.binds}
        texts = {statement.text for statement in present}
        return edited + "".join(
            _tight(each.lead) + each.text
            for each in (*self._imports, *self._omitted)
            if each.text not in texts and not (each.binds and each.binds <= bound)
        )


def _split(source: str) -> tuple[list[EditedStatement], str]:
    """The statements, and the text after the last."""
    source = with_newlines(source).removesuffix("\n")
    lines = [line + "\n" for line in source.split("\n")]
    found, position = [], 0
    for group in by_line(_parse(source).body):
        start = first_line(group[0]) - 1
        end = group[-1].end_lineno or group[-1].lineno
        binds = frozenset(name for node in group for name in _bound_names(node))
        uses = frozenset(name for node in group for name in _used_names(node))
        found.append(EditedStatement("".join(lines[position:start]), "".join(lines[start:end]), group[0], binds, uses))
        position = end
    return found, "".join(lines[position:])


def _parse(source: str) -> ast.Module:
    try:
        return parse(source)
    except SyntaxError as error:
        raise EditError(f"not valid Python: {error.msg}, at `{(error.text or '').strip()}`") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise EditError(f"not valid Python: {error}") from error


def _bound_names(node: ast.AST) -> Iterable[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, _IMPORTS):
        yield from ((alias.asname or alias.name).partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _used_names(node: ast.AST) -> set[str]:
    """The module-level names that it reads. A parameter called `inputs` is not the spec's."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if not isinstance(node, ast.FunctionDef):
        return {name for child in ast.iter_child_nodes(node) for name in _used_names(child)}
    local = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
    local |= {name for child in node.body for name in _bound_names(child)}
    local -= {name for child in ast.walk(node) if isinstance(child, ast.Global) for name in child.names}
    inside = {name for child in node.body for name in _used_names(child)} - local
    header = [node.args, *node.decorator_list, *([node.returns] if node.returns else [])]
    return inside.union(*map(_used_names, header))


def _reach(module: Sequence[EditedStatement], starts: Iterable[int]) -> set[int]:
    """The given statements and all that they depend on."""
    reached: set[int] = set()
    pending = set(starts)
    while pending:
        reached |= pending
        names = {name for at in pending for name in module[at].uses}
        pending = {at for at, statement in enumerate(module) if statement.binds & names} - reached
    return reached


def _is_harness(statement: EditedStatement) -> bool:
    named = any(name in SPEC_NAMES or name.lower().startswith("test") for name in statement.binds)
    return named or statement.is_main_block


def _is_preamble(statement: EditedStatement) -> bool:
    node = statement.node
    return statement.is_import or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _refuse_method(module: Sequence[EditedStatement], new: EditedStatement) -> None:
    for old in module:
        members = old.node.body if isinstance(old.node, ast.ClassDef) else []
        if any(isinstance(member, ast.FunctionDef) and member.name in new.binds for member in members):
            raise EditError(f"{min(new.binds)} is a method of {min(old.binds)}; send the whole class")


def _nearest_line(source: str, old: str) -> str:
    lines = [line.rstrip() for line in source.split("\n")]
    for line in old.split("\n"):
        if line.strip() and not any(line.strip() in other for other in lines):
            close = difflib.get_close_matches(line, lines, n=1)
            return f": it has no `{line.strip()}`" + (f", but has `{close[0].strip()}`" if close else "")
    return ": check the indentation and the order of the lines"


def _tight(gap: str) -> str:
    return re.sub(r"(?m)(^[ \t]*\n){3,}", "\n\n", gap)
