"""Finds the table and the dispatcher that an earlier run put into a file, and gives the code without them."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from teco.dispatch.codegen.branches import MARK, branches_of
from teco.records.workload import Target
from teco.source.definitions import Definitions
from teco.source.renaming import rename_globals
from teco.source.splicing import Edit, span_of, spliced
from teco.source.statements import Function, Statement, read_statements
from teco.source.transplanting import without, without_unused

_RELEASED_MARK = "# Optimised by TECO for"  # at the top of the file, where the chooser had no docstring


@dataclass(frozen=True)
class EarlierFunction:
    """A table or a chooser."""

    name: str
    statement: Statement
    branches: Sequence[str]
    fallback: str  # the expression that its last line returns


def table_name(target: Target) -> str:
    return f"_{target.name.removesuffix('.apply').removesuffix('.forward').replace('.', '_').strip('_').lower()}_config"


def chooser_name(target: Target) -> str:
    return f"_choose_{target.root.strip('_').lower()}"


def find_earlier(source: str, name: str) -> EarlierFunction | None:
    """`name` may have been given a number."""
    for statement in read_statements(source) if MARK in source or _RELEASED_MARK in source else ():
        node = statement.node
        if isinstance(node, Function) and re.fullmatch(rf"{name}(_\d+)?", node.name):
            is_ours = MARK in " ".join((ast.get_docstring(node) or "").split()) or _RELEASED_MARK in source
            if is_ours and isinstance(last := node.body[-1], ast.Return) and last.value:
                return EarlierFunction(node.name, statement, branches_of(node, source), ast.unparse(last.value))
    return None


def has_earlier_change(source: str, target: Target) -> bool:
    return any(find_earlier(source, name) for name in (table_name(target), chooser_name(target)))


def original_names(source: str, target: Target, chooser: EarlierFunction) -> Mapping[str, str]:
    """The names that the dispatcher took over, each with what the original is called since."""
    if chooser.fallback == "None":
        return {}
    names = Definitions(source, "the file").names
    aliases = {alias: f"_{alias.strip('_')}_original" for alias in target.aliases}
    return {target.root: chooser.fallback.partition(".")[0]} | {a: new for a, new in aliases.items() if new in names}


def without_dispatcher(source: str, target: Target) -> str:
    if not (chooser := find_earlier(source, chooser_name(target))):
        return source
    module, renamed = Definitions(source, "the file"), original_names(source, target, chooser)
    added = {name for name in module.closure([chooser.name]) if name.startswith("_")}
    if renamed:
        wrappers = [each for each in module.defining([target.root]) if chooser.name in each.uses]
        text = rename_globals(without(source, wrappers), {new: old for old, new in renamed.items()}, {})
    else:
        text, helpers = _without_prologue(module, chooser.name)
        added |= helpers
    return without_unused(text, added - {*renamed.values()})


def _without_prologue(module: Definitions, chooser: str) -> tuple[str, set[str]]:
    """For a target that asks the chooser itself. An operator also gets its own autograd formula back."""
    edits = []
    for function in (node for each in module.statements for node in each.walk() if isinstance(node, Function)):
        asking = (each for each in function.body if isinstance(each, ast.If) and f":= {chooser}(" in ast.unparse(each))
        edits += [Edit((each.lineno, 0), ((each.end_lineno or 0) + 1, 0), "") for each in asking]
    helpers = {
        name for name in module.names if re.fullmatch(r"_\w+_GRADIENTS|_set_up_chosen_\w+|_chosen_\w+_backward", name)
    }
    helpers &= {
        name for each in module.statements if chooser in module.closure(each.uses) for name in each.uses | each.binds
    }
    pair: Sequence[ast.expr] = ()
    for statement in module.statements:
        match statement.node:
            case ast.Assign([ast.Name(name)], ast.Dict(values=[ast.Tuple(pair)])) if name in helpers:
                continue
            case ast.Assign([ast.Subscript(ast.Name(name))]) if name in helpers:
                edits.append(Edit((statement.first, 0), (statement.last + 1, 0), ""))
            case ast.Expr(ast.Call(args=[*_, backward], keywords=[*_, setup])) if pair and statement.uses & helpers:
                edits += [
                    Edit(*span_of(old), ast.unparse(new))
                    for old, new in zip((setup.value, backward), pair, strict=True)
                ]
    return spliced(module.source, edits), helpers
