"""Edits to a Python module's text. Whatever an edit does not name keeps its comments and format."""

import ast
import difflib
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from teco.records.errors import TecoError
from teco.records.workload import SPEC_NAMES
from teco.source.definitions import Definitions
from teco.source.parsing import with_newlines
from teco.source.splicing import Edit, span_of, spliced
from teco.source.statements import Statement, is_kernel, read_statements

# The parser's remarks on foreign text are not for the user, and catch_warnings is unsafe in threads.
warnings.filterwarnings("ignore", module="<unknown>")

_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
_SHORT_DEFINITION = 300  # characters; a comment in its place would save little


class EditError(TecoError):
    """The edit cannot be applied. The message tells its author what to change."""


def statements(source: str) -> list[Statement]:
    try:
        return read_statements(source)
    except SyntaxError as error:
        raise EditError(f"not valid Python: {error.msg}, at `{(error.text or '').strip()}`") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise EditError(f"not valid Python: {error}") from error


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
    shared: list[tuple[int, Statement]] = []  # new statements whose namesake must stay, as it does more
    before = [""] * (len(module) + 1)
    after_imports = next((at for at, old in enumerate(module) if not _is_preamble(old)), len(module))
    known = {ast.dump(old.node) for old in module}
    imports = ""
    # Backwards, so that what is added lands ahead of every later statement of `code` that may need it.
    anchor = len(module)
    edit = statements(textwrap.dedent(with_newlines(code)))
    for new in reversed(edit):
        places = _counterparts(module, new, edit)
        if new.is_import:
            imports = imports if ast.dump(new.node) in known else new.text + imports
        elif places and not new.is_main_block:
            anchor = min(anchor, places[0])
            needed = [at for at, old in enumerate(module) if old.binds & new.uses_on_import and not old.is_main_block]
            if _can_replace(new, [module[at] for at in places], has_its_inputs=max(needed, default=-1) < places[0]):
                replacements = dict.fromkeys(places, "") | {places[0]: new.text} | replacements
            elif ast.dump(new.node) not in known:
                shared.insert(0, (max(places + needed), new))
        elif not (ast.dump(new.node) in known or new.is_main_block or _is_preamble(new)):
            _refuse_method(module, new)
            before[anchor] = f"\n\n{new.lead.lstrip()}{new.text}{before[anchor]}"
    for at, new in shared:
        replacements[at] = _overridden(replacements.get(at, module[at].text), new)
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
    _omitted: tuple[Statement, ...] = ()
    _imports: tuple[Statement, ...] = ()  # those that the omitted statements use
    _folded: tuple[Statement, ...] = ()  # each stands in `text` as a comment
    _shown: tuple[Statement, ...] = ()  # the folded ones may need these, which their reader cannot know

    @classmethod
    def of(cls, source: str, entry_points: Collection[str]) -> "Excerpt":
        try:
            module, tail = _split(source)
        except EditError:
            return cls(source)
        roots = {name.partition(".")[0] for name in entry_points}
        harness = _reach(module, filter(_is_harness, module))
        kept = _reach(module, (each for each in module if each not in harness or each.binds & roots or each.is_import))
        omitted = tuple(each for each in module if each not in kept)
        needed = {name for statement in omitted for name in statement.uses}
        text = "".join(_tight(each.lead) + each.text for each in module if each in kept) + _tight(tail)
        imports = tuple(each for each in module if each.is_import and each.binds & needed)
        return cls(text.strip("\n") + "\n", omitted, imports)

    def without_untimed(
        self, entry_points: Collection[str], launched: Collection[str], others: Collection[str]
    ) -> "Excerpt":
        """With a comment in place of each of the `others` kernels, and of each long definition that is never reached.

        What launches a kernel of `launched` stays, since an edit of that kernel may have to reach it.
        """
        try:
            module = statements(self.text)
        except EditError:
            return self
        kernels = [each for each in module if is_kernel(each.node)]
        on_import = {name for each in module for name in each.uses_on_import}
        shown = _reach(kernels, (each for each in kernels if each.binds - {*others} or each.binds & on_import))
        host = [each for each in module if each not in kernels]
        registered = [name for each in host if _decorators(each) for name in each.binds]  # as a decorator may do
        roots = [name.partition(".")[0] for name in (*entry_points, *registered)]
        kept = Definitions(self.text, "the module").closure(roots) | on_import | {*registered}
        kept |= {name for name, times in Counter(name for each in module for name in each.binds).items() if times > 1}
        shown |= {
            each
            for each in host
            if each.binds & kept
            or each.uses & {*launched}
            or not each.is_definition
            or len(each.text) < _SHORT_DEFINITION
        }
        folded = tuple(each for each in module if each not in shown and self.text.count(each.text) == 1)
        text = self.text
        for each in folded:
            text = text.replace(each.text, _placeholder(each))
        return replace(self, text=text, _folded=folded, _shown=tuple(each for each in module if each in shown))

    def left_out(self, name: str) -> str:
        """The code that a comment stands for."""
        if not (found := [each.text for each in self._folded if name in each.binds]):
            raise EditError(f"no function named {name!r} is left out")
        return found[0]

    def restore(self, edited: str) -> str:
        """The whole module again. The spec and tests go last, and a function goes where its comment stands."""
        edited = with_newlines(edited).rstrip("\n") + "\n"
        try:
            present = statements(edited)
        except EditError:
            return edited
        bound = {name for statement in present for name in statement.binds}
        texts = {statement.text for statement in present}
        lost = [each for each in self._folded if _placeholder(each) not in edited]
        removed = [each for each in self._shown if not each.binds <= bound]
        reached = _reach(removed, self._folded)
        needed = [each for each in removed if each in reached]
        for each in self._folded:
            edited = edited.replace(_placeholder(each), "" if each.binds <= bound else each.text, 1)
        return edited + "".join(
            _tight(each.lead) + each.text
            for each in dict.fromkeys((*self._imports, *needed, *lost, *self._omitted))
            if each.text not in texts and not (each.binds and each.binds <= bound)
        )


def _placeholder(definition: Statement) -> str:
    return f"# {', '.join(sorted(definition.binds))} is not timed, so it is left out. Keep this line.\n"


def _split(source: str) -> tuple[list[Statement], str]:
    """The statements, and the text after the last."""
    found, lines = statements(source), with_newlines(source).removesuffix("\n").split("\n")
    return found, "".join(f"{line}\n" for line in lines[found[-1].last if found else 0 :])


def _counterparts(module: Sequence[Statement], new: Statement, edit: Sequence[Statement]) -> list[int]:
    """For each of its names, the statement in force. `f = wrap(f)` stays, unless a new decorator does its work."""
    is_plain = new.is_definition or isinstance(new.node, _Assignment)
    eligible = [at for at, old in enumerate(module) if old.binds == new.binds or (is_plain and not old.is_import)]
    eligible = [at for at in eligible if not (module[at].is_main_block or isinstance(module[at].node, ast.Delete))]
    found = set()
    for name in new.binds:
        binders = [at for at in eligible if name in module[at].binds]
        alike = [at for at in binders if _is_update(module[at]) == _is_update(new)]
        keeps_wrapper = new.is_definition and alike and _decorators(new) <= _decorators(module[alike[-1]])
        is_updated = any(name in each.binds and _is_update(each) for each in edit)
        found.update((alike if alike and (keeps_wrapper or is_updated) else binders)[-1:])
    return sorted(found)


def _can_replace(new: Statement, olds: Sequence[Statement], *, has_its_inputs: bool) -> bool:
    if [old.binds for old in olds] == [new.binds]:
        return _is_update(olds[0]) or not _is_update(new)
    return has_its_inputs and all(old.binds <= new.binds and isinstance(old.node, _Assignment) for old in olds)


def _decorators(statement: Statement) -> int:
    return len(getattr(statement.node, "decorator_list", ()))


def _is_update(statement: Statement) -> bool:
    is_assignment = len(statement.nodes) == 1 and isinstance(statement.node, _Assignment)
    return is_assignment and bool(statement.binds & statement.uses_on_import)


def _overridden(text: str, new: Statement) -> str:
    """`BM, BN = 128, 64` for `BM, BN = 64, 64` and `BM = 128`. Where it is not so simple, `new` follows the text."""
    old, wanted = statements(text), _assigned_values(new)
    present = {name: value for statement in old for name, value in _assigned_values(statement).items()}
    if not new.binds <= wanted.keys() & present.keys() or any(new.uses & statement.binds for statement in old):
        return text + new.text
    return spliced(text, [Edit(*span_of(present[name]), ast.unparse(value)) for name, value in wanted.items()])


def _assigned_values(statement: Statement) -> dict[str, ast.expr]:
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in statement.nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs += zip(targets, values, strict=True)
            case ast.Assign([target], value):
                pairs.append((target, value))
    return {target.id: value for target, value in pairs if isinstance(target, ast.Name)}


def _reach(module: Sequence[Statement], starts: Iterable[Statement]) -> set[Statement]:
    """The given statements and all that they depend on."""
    reached: set[Statement] = set()
    pending = set(starts)
    while pending:
        reached |= pending
        names = {name for statement in pending for name in statement.uses}
        pending = {statement for statement in module if statement.binds & names} - reached
    return reached


def _is_harness(statement: Statement) -> bool:
    named = any(name in SPEC_NAMES or name.lower().startswith("test") for name in statement.binds)
    return named or statement.is_main_block


def _is_preamble(statement: Statement) -> bool:
    node = statement.node
    return statement.is_import or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _refuse_method(module: Sequence[Statement], new: Statement) -> None:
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
