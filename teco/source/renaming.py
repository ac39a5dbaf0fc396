"""Renames a module's globals, and nothing that merely shares their spelling. Lines stay where they are."""

import ast
import keyword
import re
from collections.abc import Iterable, Mapping

import libcst as cst
from libcst.metadata import Assignment, GlobalScope, MetadataWrapper, ScopeProvider

from teco.records.errors import InputError
from teco.source.parsing import parse
from teco.source.registrations import operator_literals, with_calls_renamed
from teco.source.splicing import Edit, span_of, spliced

_AnyImport = cst.Import | cst.ImportFrom


class Namespace:
    """Hands out names that occur nowhere in the given sources, so that no scope can capture them."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._taken = {word for source in sources for word in re.findall(r"\w+", source)}

    def fresh(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken or keyword.iskeyword(name):
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name

    def private(self, name: str, suffix: str) -> str:
        """`_kernel_tiled` for `kernel`, `_BLOCK_TILED` for `BLOCK` and `_NormTiled` for `Norm`."""
        if name.startswith("::"):  # an operator
            return f"::{self.fresh(f'{name[2:]}_{suffix}')}"
        stem = name.strip("_")
        if stem.isupper():
            return self.fresh(f"_{stem}_{suffix.upper()}")
        if stem[:1].isupper() and "_" not in stem:
            return self.fresh(f"_{stem}{suffix.title().replace('_', '')}")
        return self.fresh(f"_{stem}_{suffix}" if stem else f"_{suffix}")


def slug(text: str) -> str:
    """A few words of any text, fit to be part of a name."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "_".join(words[:4])[:32].strip("_") or "variant"


def rename_globals(source: str, names: Mapping[str, str], operators: Mapping[str, str]) -> str:
    """`operators` renames torch.library operators, whose names are global to the process."""
    source = _with_operators_renamed(source, operators) if operators else source
    try:
        wrapper = MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True)
    except cst.ParserSyntaxError as error:
        raise InputError(f"cannot parse line {error.raw_line} of the module: {error.message}") from error
    nodes: set[cst.CSTNode] = set()
    for scope in set(wrapper.resolve(ScopeProvider).values()):
        if isinstance(scope, GlobalScope):
            for name in names:
                for assignment in scope.assignments[name]:
                    if isinstance(assignment, Assignment):
                        nodes.add(assignment.node)
                    nodes.update(access.node for access in assignment.references)
                nodes.update(access.node for access in scope.accesses[name])
    nodes |= {node.name for node in nodes if isinstance(node, cst.FunctionDef | cst.ClassDef)}
    return wrapper.module.visit(_Renamer(nodes, names)).code


def _with_operators_renamed(source: str, operators: Mapping[str, str]) -> str:
    edits = []
    for name, literal in operator_literals(parse(source), operators):
        if name in operators:
            text = ast.get_source_segment(source, literal) or ""
            edits.append(Edit(*span_of(literal), re.sub(rf"\b{name}\b(?!::)", operators[name], text, count=1)))
    return with_calls_renamed(spliced(source, edits), operators)


class _Renamer(cst.CSTTransformer):
    def __init__(self, nodes: set[cst.CSTNode], names: Mapping[str, str]) -> None:
        super().__init__()
        self._nodes, self._names = nodes, names

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return self._renamed(updated_node) if original_node in self._nodes else updated_node

    def leave_Global(self, original_node: cst.Global, updated_node: cst.Global) -> cst.Global:
        names = [item.with_changes(name=self._renamed(item.name)) for item in original_node.names]
        return updated_node.with_changes(names=names)

    def leave_Import(self, original_node: _AnyImport, updated_node: _AnyImport) -> _AnyImport:
        if original_node not in self._nodes or isinstance(original_node.names, cst.ImportStar):
            return updated_node
        return original_node.with_changes(names=[self._aliased(alias) for alias in original_node.names])

    leave_ImportFrom = leave_Import

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
        # libcst counts `a.b` as one use of the name `a.b` after `import a.b`.
        if original_node in self._nodes and isinstance(original_node.value, cst.Name):
            return updated_node.with_changes(value=self._renamed(original_node.value))
        return updated_node

    def _renamed(self, name: cst.Name) -> cst.Name:
        return name.with_changes(value=self._names.get(name.value, name.value))

    def _aliased(self, alias: cst.ImportAlias) -> cst.ImportAlias:
        new = self._names.get(alias.evaluated_alias or alias.evaluated_name)
        return alias.with_changes(asname=cst.AsName(cst.Name(new))) if new else alias
