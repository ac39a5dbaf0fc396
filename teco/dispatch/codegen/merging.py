from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from teco.dispatch.plan import Variant
from teco.records.errors import InputError
from teco.records.text import one_line
from teco.records.workload import GatheredDefinition
from teco.source.definitions import Definitions
from teco.source.parsing import with_newlines
from teco.source.renaming import Namespace, rename_globals, slug
from teco.source.splicing import split_lines
from teco.source.statements import Import, Statement


@dataclass(frozen=True)
class Addition:
    """The code and imports that one variant adds to the module."""

    variant: Variant
    definitions: Definitions
    code: str
    imports: tuple[str, ...]
    names: Mapping[str, str]  # each name that the variant needs -> its name in the merged module


def read_variant(variant: Variant, root: str) -> Definitions:
    label = f"variant {one_line(variant.name)!r}"
    module = Definitions(with_newlines(variant.source), label)
    if root not in module.names:
        raise InputError(f"{label} does not define {root}")
    return module


class Merger:
    """Adds variants to a module one at a time, sharing identical definitions and renaming the others."""

    def __init__(
        self,
        original: Definitions,
        renamed: Mapping[str, str],
        imports: Collection[str],
        namespace: Namespace,
        borrowed: Sequence[GatheredDefinition] = (),
        host_names: Collection[str] = (),
    ) -> None:
        """`renamed` holds the original's names that pass to the dispatcher, with their replacements, and
        `imports` the statements that will have run before the variants are defined. What is `borrowed` is in
        `original` but not in the file, so a variant that leaves it unchanged imports it. No import takes one
        of the file's `host_names`, which another entry point's variants may have added to."""
        self._host_names = host_names
        self._borrowed = {item.name: Import(item.module, item.own_name, None) for item in borrowed}
        self._namespace = namespace
        self._known = {original.fingerprint(name): renamed.get(name, name) for name in original.names}
        self._bound = set(original.names)
        self._imports = set(imports)
        self._effects = {statement.code for statement in original.effects()}

    def add(self, variant: Variant, module: Definitions, roots: Collection[str]) -> Addition:
        effects = [statement for statement in module.effects() if statement.code not in self._effects]
        self._effects.update(statement.code for statement in effects)
        needed = module.closure(set(roots).union(*(statement.uses for statement in effects)))
        fingerprints = {name: module.fingerprint(name) for name in sorted(needed)}
        own = _with_their_state(module, {name for name in needed if fingerprints[name] not in self._known})

        suffix = slug(variant.name)
        names = {}
        for name, fingerprint in fingerprints.items():
            if name not in own:
                names[name] = self._known[fingerprint]
                continue
            plain_import = not module.defining([name]) and name not in self._bound
            names[name] = name if plain_import else self._namespace.private(name, suffix)
            self._known.setdefault(fingerprint, names[name])
            self._bound.add(names[name])

        kept = {name: self._borrowed[names[name]] for name in sorted(needed - own) if names[name] in self._borrowed}
        plain = {item.binds: item for item in module.imports if item.module and not module.defining([item.binds])}
        for name, item in (plain | kept).items():
            if names.get(name) in self._host_names and item.code(names[name]) not in self._imports:
                names[name] = self._namespace.private(name, suffix)

        statements = sorted([*module.defining(own), *effects], key=lambda statement: statement.first)
        used = {"*", *roots}.union(*(statement.uses for statement in statements))
        wanted = [item.code(names.get(item.binds)) for item in module.imports if item.binds in used]
        wanted += [item.code(names[name]) for name, item in kept.items() if name in used]
        imports = tuple(code for code in dict.fromkeys(wanted) if code not in self._imports)
        self._imports.update(imports)
        changed = {name: new for name, new in names.items() if new != name and name.isidentifier()}
        operators = {name[2:]: new[2:] for name, new in names.items() if new != name and name.startswith("::")}
        lines = split_lines(rename_globals(module.source, changed, operators)) if statements else []
        return Addition(variant, module, _excerpt(lines, statements, module), imports, names)


def _with_their_state(module: Definitions, own: set[str]) -> set[str]:
    """Adds to `own` the globals that its code writes, such as a cache, and their readers. These cannot be shared."""
    while True:
        statements = module.defining(own)
        state = set().union(*(s.state | s.binds | s.registers for s in statements)) & (module.names - module.imported)
        readers = {name for name in module.closure(own) if module.closure([name]) & state}
        if state | readers <= own:
            return own
        own = own | state | readers


def _excerpt(lines: list[str], statements: list[Statement], module: Definitions) -> str:
    """The statements with the comments just above them, spaced as a formatter would."""
    text, after_block = "", False
    for statement in statements:
        limit = max((other.last for other in module.statements if other.last < statement.first), default=0)
        start = statement.first - 1
        while start > limit and lines[start - 1].startswith("#"):
            start -= 1
        if text and (statement.is_definition or after_block):
            text += "\n\n"
        text += "".join(lines[start : statement.last]).rstrip("\n") + "\n"
        after_block = statement.is_definition
    return text
