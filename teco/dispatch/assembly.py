"""Works out where the dispatcher goes in a kernel file, and what everything is then called."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from teco.dispatch.definitions import Definitions, Statement, with_newlines
from teco.dispatch.merging import Addition, Merger, read_variant
from teco.dispatch.plan import ORIGINAL, Plan
from teco.dispatch.renaming import Namespace, slug
from teco.records.errors import InputError
from teco.records.packages import spelled_in
from teco.records.workload import Target, Workload


@dataclass(frozen=True)
class Names:
    """Of what the dispatcher defines."""

    choose: str
    guards: Mapping[str, str]  # by variant
    on_gpu: str
    capability: str
    gpu_cache: str
    interpreted: str
    layout: str
    aligned: str


@dataclass(frozen=True)
class Assembly:
    target: Target
    original: Definitions
    root: str  # the global that the target is, or is an attribute of
    renamed: Mapping[str, str]  # the original's names that the dispatcher takes over
    rebound: tuple[str, ...]  # aliases that are bound before the dispatcher exists
    after_line: int
    imports: frozenset[str]  # those of the original's that run before that line
    additions: tuple[Addition, ...]
    entries: Mapping[str, str]  # a variant's name, or ORIGINAL -> the expression that is called
    names: Names


def assemble(workload: Workload, plan: Plan, other_text: str = "") -> Assembly:
    """New names also avoid every word of `other_text`."""
    target = workload.target
    original = Definitions(with_newlines(workload.host_source), workload.file)
    searched = Definitions(with_newlines(workload.source), workload.file)
    root, dot, attribute = target.name.partition(".")
    if not original.defining([root]):
        raise InputError(f"{workload.file} does not define {root}, so no dispatcher can take its place")
    if dot and not any(isinstance(s.nodes[0], ast.ClassDef) for s in original.defining([root])):
        raise InputError(f"{root} is not a class: give {target.name} a name of its own, and target that")
    modules = [read_variant(variant, root) for variant in plan.variants]

    aliases = [alias for alias in target.aliases if alias in original.names and alias != root]
    used = original.closure({root}.union(*(module.closure([root]) for module in modules)))
    needed = used | original.closure(a for a in aliases if not _follows(original.defining([a]), target))
    first_imports = {item.binds: s for s in reversed(original.statements) for item in s.imports}
    importing = [statement for name, statement in first_imports.items() if name in needed]
    after_line = max(statement.last for statement in [*original.defining(needed), *importing])
    rebound = tuple(a for a in aliases if all(s.last <= after_line for s in original.defining([a])))

    namespace = Namespace([original.source, searched.source, other_text, *(module.source for module in modules)])
    # An alias that the code itself calls must keep its meaning there, or a variant could call itself.
    renamed = {name: namespace.private(name, "original") for name in (root, *rebound) if name in used}
    imports = frozenset(item.code() for s in original.statements if s.last <= after_line for item in s.imports)
    file = Path(workload.file)
    borrowed = [replace(item, module=spelled_in(file, original.source, item.module)) for item in workload.borrowed]
    merger = Merger(searched, renamed, imports, namespace, borrowed, original.names)
    additions = tuple(merger.add(v, module, root) for v, module in zip(plan.variants, modules, strict=True))
    entries = {ORIGINAL: renamed[root], **{item.variant.name: item.names[root] for item in additions}}
    names = Names(
        choose=namespace.fresh(f"_choose_{root.strip('_').lower()}"),
        guards=_guard_names(plan, namespace),
        on_gpu=namespace.fresh("_on_tuned_gpu"),
        capability=namespace.fresh("_TUNED_CAPABILITY"),
        gpu_cache=namespace.fresh("_IS_TUNED_GPU"),
        interpreted=namespace.fresh("_INTERPRETED"),
        layout=namespace.fresh("_layout"),
        aligned=namespace.fresh("_aligned"),
    )
    entries = {name: entry + dot + attribute for name, entry in entries.items()}
    return Assembly(target, original, root, renamed, rebound, after_line, imports, additions, entries, names)


def _guard_names(plan: Plan, namespace: Namespace) -> dict[str, str]:
    """Variants with the same guard share one function."""
    names: dict[str, str] = {}
    for forms in dict.fromkeys(variant.forms for variant in plan.variants):
        sharing = [variant.name for variant in plan.variants if variant.forms == forms]
        wish = "_is_verified" if len(sharing) == len(plan.variants) else f"_is_verified_for_{slug(sharing[0])}"
        names |= dict.fromkeys(sharing, namespace.fresh(wish))
    return names


def _follows(statements: Sequence[Statement], target: Target) -> bool:
    """Whether an alias is just `alias = target`, which picks up the dispatcher if it comes after it."""
    nodes = [node for statement in statements for node in statement.nodes]
    return all(isinstance(node, ast.Assign) and ast.unparse(node.value) == target.name for node in nodes)
