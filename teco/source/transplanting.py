"""Carries the changes between two versions of some code over into a file, one top-level statement at a time."""

import ast
import itertools
import sys
from collections.abc import Collection, Iterable

from teco.records.errors import InputError
from teco.source.definitions import Definitions
from teco.source.splicing import split_lines
from teco.source.statements import Statement, read_statements


def transplanted(text: str, before: str, after: str, root: str, replaceable: str = "") -> str:
    """`text`, with what `root` needs as `after` has it. What changes must be there as in `before` or `replaceable`."""
    file, old, new = (Definitions(source, "the file") for source in (text, before, after))
    unchanged = {statement.code for statement in old.statements}
    expected = unchanged | {statement.code for statement in Definitions(replaceable, "the file").statements}
    effects = [statement for statement in new.effects() if statement.code not in unchanged]
    needed = new.closure({root}.union(*(statement.uses for statement in effects)))
    wanted = {*new.defining(needed), *effects}
    by_code = {statement.code: statement for statement in file.statements}
    lines, line, used = split_lines(text if text.endswith("\n") else f"{text}\n"), 0, set[str]()
    added = [""] * (len(lines) + 1)  # after each line
    for statement in new.statements:
        if twin := by_code.get(statement.code):
            line = max(line, twin.last)
        elif statement in wanted and statement.code not in unchanged:
            used |= statement.uses
            match [each for each in file.statements if each.binds & statement.binds]:
                case [] if not statement.binds & old.names:
                    added[line] += statement.lead + statement.text
                case [theirs] if theirs.code in expected and theirs.binds == statement.binds:
                    lines[theirs.first - 1 : theirs.last] = [statement.text] + [""] * (theirs.last - theirs.first)
                    line = max(line, theirs.last)
                case _:
                    raise InputError(f"this file does not define {min(statement.binds)} once, and as it was searched")
    result = "".join(itertools.chain.from_iterable(zip(["", *lines], added, strict=True)))
    moved_up = opening_imports(after) - opening_imports(before) - opening_imports(text)
    imports = [i for i in new.imports if i.binds in used and (i.binds not in file.names or i.code() in moved_up)]
    result = with_imports(result, [item.code() for item in imports])
    if missing := used & new.names - Definitions(result, "the file").names:
        raise InputError(f"{min(missing)} is defined in another file")
    return without_unused(result, {name for name in old.closure([root]) - needed if name.startswith("_")})


def without_unused(text: str, names: Collection[str]) -> str:
    """Removes the definitions of those of these names that nothing else in the text needs, with their comments."""
    statements, module = read_statements(text), Definitions(text, "the file")
    candidates = {(each.first, each.last) for each in module.defining(names) if each.binds <= set(names)}
    others = [each for each in statements if (each.first, each.last) not in candidates]
    kept = {each.first for each in module.defining(module.closure(set().union(*(s.uses | s.calls for s in others))))}
    return without(text, [each for each in statements if each not in others and each.first not in kept])


def without(text: str, statements: Iterable[Statement]) -> str:
    lines = split_lines(text)
    for statement in statements:
        start = statement.first - 1 - statement.lead.count("\n")
        lines[start : statement.last] = [""] * (statement.last - start)
    return "".join(lines)


def opening_imports(text: str) -> set[str]:
    """Those above the first definition. Some files import torch only further down, for their tests."""
    opening = itertools.takewhile(lambda statement: not statement.is_definition, read_statements(text))
    return {item.code() for statement in opening for item in statement.imports}


def with_imports(text: str, imports: Collection[str], before_line: int | None = None) -> str:
    """Standard-library imports go at the top. Others go after the file's own, which may follow a change to sys.path."""

    def is_standard(code: str) -> bool:
        return code.split()[1].partition(".")[0] in sys.stdlib_module_names

    statements, lines = read_statements(text), split_lines(text)
    first = statements[0]
    has_docstring = isinstance(first.node, ast.Expr) and isinstance(first.node.value, ast.Constant)
    opening = list(itertools.takewhile(lambda s: s.is_import, statements[has_docstring:]))
    start = first.last if has_docstring else first.first - 1
    limit = before_line or next((s.first for s in statements if s.is_definition), len(lines))
    last = max((s.last for s in statements if s.imports and s.last <= limit), default=start)
    lines.insert(last, "".join(f"{code}\n" for code in dict.fromkeys(imports) if not is_standard(code)))
    standard = "".join(f"{code}\n" for code in sorted(set(filter(is_standard, imports))))
    # A __future__ import must stay first, and it counts as the standard library's.
    if theirs := [statement for statement in opening if is_standard(statement.code)]:
        lines.insert(theirs[-1].last, standard)
    elif standard:
        lines.insert(opening[0].first - 1 if opening else start, f"{standard}\n")
    return "".join(lines)
