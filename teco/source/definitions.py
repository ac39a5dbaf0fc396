import ast
import hashlib
from collections.abc import Iterable
from dataclasses import replace

from teco.records.errors import InputError
from teco.source.statements import Function, Statement, read_statements


class Definitions:
    """An index of a module's statements by the names that they define. Its `__main__` block is left out."""

    def __init__(self, source: str, label: str) -> None:
        try:
            self.statements = [_without_fake_name(item) for item in read_statements(source) if not item.is_main_block]
        except (SyntaxError, ValueError, RecursionError) as error:
            raise InputError(f"{label} is not valid Python: {error}") from error
        self.source = source
        self.imports = [item for statement in self.statements for item in statement.imports]
        self.imported = {item.binds for item in self.imports}
        self.names = self.imported.union(*(statement.binds | statement.registers for statement in self.statements))
        self._defining: dict[str, list[Statement]] = {}
        for statement in (item for item in self.statements if not item.imports):
            for name in statement.binds | statement.registers | (statement.alters & (self.names - self.imported)):
                self._defining.setdefault(name, []).append(statement)

    def defining(self, names: Iterable[str]) -> list[Statement]:
        """The statements, imports aside, that make these names what they are, in the file's order."""
        found = {statement for name in names for statement in self._defining.get(name, ())}
        return sorted(found, key=lambda statement: statement.first)

    def effects(self) -> list[Statement]:
        """Statements that define nothing, such as `triton.set_allocator(...)`."""
        defining = set(self.defining(self.names))
        return [s for s in self.statements if s not in defining and s.uses and not s.imports]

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
        parts = [
            (
                member,
                sorted({item.meaning for item in self.imports if item.binds == member}),
                [statement.code for statement in self.defining([member])],
            )
            for member in sorted(self.closure([name]))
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


def _without_fake_name(statement: Statement) -> Statement:
    """`_` is the usual name of an operator's fake implementation, which ties it to no other."""
    is_fake = isinstance(statement.node, Function) and (statement.registers or statement.alters)
    return replace(statement, binds=statement.binds - {"_"}) if is_fake else statement
