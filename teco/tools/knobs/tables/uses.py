"""Edits a source so that its knobs take their values from a table, and keep their own where it has none."""

import ast
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from teco.records.errors import InputError
from teco.records.run.strategy import Config
from teco.tools.knobs.edits import SourceEditor
from teco.tools.knobs.knob import Knob, Knobs
from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.settings import Setting
from teco.tools.knobs.syntax import assignments, constant, find_all, last_word, parameters, reads, stored

Path = tuple[str, ...]  # the keys that lead to a number in a row


@dataclass(frozen=True)
class _Use:
    """One place that reads a knob's value from the row."""

    knob: Knob
    path: Path
    place: Setting | LaunchSite


class TableUses:
    """The places where some knobs are set. Those that an autotuner sets are no part of it."""

    def __init__(self, knobs: Knobs, names: Collection[str]) -> None:
        self._knobs, self._module = knobs, knobs.module
        self._used = [knob for knob in knobs.knobs if knob.name in names]
        self._uses = [use for knob in self._used for use in self._uses_of(knob)]
        self.launch = self._sole_launch()  # if set, the row is simply its keywords

    def keep_to(self, is_on_path: Callable[[ast.AST], bool]) -> list[ast.AST]:
        """Returns where the row must be at hand. Other code may read the same constants, and keeps them."""
        places = [use.place.node if isinstance(use.place, Setting) else use.place.call for use in self._uses]
        self._uses = [use for use, place in zip(self._uses, places, strict=True) if is_on_path(place)]
        if lost := [knob.name for knob in self._used if all(use.knob is not knob for use in self._uses)]:
            raise InputError(f"no chain of plain calls leads from the target to the code that sets {lost[0]}")
        return list(filter(is_on_path, places))

    def row(self, config: Config) -> str:
        """As a literal. That of an empty config changes nothing."""
        row: dict[str, object] = {}
        for use in self._uses:
            if self.launch:
                literal = use.place.node if isinstance(use.place, Setting) else None
                value = config.get(use.knob.name, constant(literal) if isinstance(literal, ast.expr) else None)
                row |= {} if value is None else {use.knob.uses[0].parameter: value}
            elif use.knob.name in config:
                group = row.setdefault(use.path[0], {}) if use.path[1:] else row
                assert isinstance(group, dict)
                group[use.path[-1]] = config[use.knob.name]
        return repr(row).replace("'", '"')

    @property
    def is_read_once(self) -> bool:
        return bool(self.launch) and not self._in_variables(self.launch)

    def write(self, editor: SourceEditor, row: str) -> None:
        """`row` is the expression that holds the table's answer."""
        if self.launch:
            for use, node in self._in_variables(self.launch):
                editor.replace(node, f'{row}["{use.knob.uses[0].parameter}"]')
            editor.with_unpacked(self.launch.call, row, replacing=[knob.uses[0].parameter for knob in self._used])
            return
        for place, path in dict.fromkeys((use.place, use.path[:1]) for use in self._uses):
            get = f'{row}.get("{path[0]}", '
            if isinstance(place, LaunchSite):
                editor.with_unpacked(place.call, f"{get}{{}})")
            else:
                _write_setting(editor, place, get)

    def _uses_of(self, knob: Knob) -> Iterator[_Use]:
        parameter = knob.uses[0].parameter
        is_unique = sum(other.uses[0].parameter == parameter for other in self._knobs.knobs) == 1
        if not knob.settings:  # Triton's default differs between vendors, so the launch names it only for tuned calls
            yield _Use(knob, (_launch_key(knob), parameter), knob.uses[0].site)
        for setting in (each for given in knob.settings for each in self._at_run_time(given)):
            if setting.key:
                yield _Use(knob, (setting.variable or "config", setting.key), replace(setting, key="*"))
            else:
                yield _Use(knob, (parameter if is_unique else knob.name,), setting)

    def _at_run_time(self, setting: Setting) -> list[Setting]:
        """A constant or a default is evaluated before any call, so its readers are edited instead."""
        module = self._module
        statement, scope = module.statement(setting.node), module.scope(setting.node)
        if setting.how == "heuristic":
            raise InputError("a heuristic sets it")
        if statement is scope and isinstance(scope, ast.FunctionDef):
            name = next(name for name, default in parameters(scope).items() if default is setting.node)
            first = scope.body[min(len(scope.body) - 1, ast.get_docstring(scope) is not None)]
            return [Setting(first, "assign_before", name)]
        if isinstance(scope, ast.FunctionDef):
            return [setting]
        [name] = stored(statement) if setting.how == "replace" and len(stored(statement)) == 1 else [""]
        is_global = statement in module.tree.body
        found: Sequence[ast.expr] = reads(module.tree) if is_global else find_all(module.tree, ast.Attribute)
        readers = [node for node in found if last_word(node) == name and not self._is_shadowed(node, name)]
        hosts = [module.scope(node) for node in readers]
        is_whole = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is setting.node
        if not (name and is_whole) or any(host is module.tree or host in module.kernels.values() for host in hosts):
            raise InputError("it is set as the file is imported")
        return [Setting(node, "replace") for node in readers]

    def _is_shadowed(self, node: ast.expr, name: str) -> bool:
        scope = self._module.scope(node)
        is_local = isinstance(scope, ast.FunctionDef) and name in (*parameters(scope), *stored(scope))
        return isinstance(node, ast.Name) and is_local

    def _sole_launch(self) -> LaunchSite | None:
        sites = {use.site for knob in self._used for use in knob.uses}
        if len(sites) != 1 or None in [item.arg for site in sites for item in site.call.keywords]:
            return None
        site = sites.pop()
        keywords = {item.arg: item.value for item in site.call.keywords}
        scope = self._module.scope(site.call)
        pairs = [pair for statement in getattr(scope, "body", ()) for pair in assignments(statement)]
        stores = Counter(node.id for node in find_all(scope, ast.Name) if isinstance(node.ctx, ast.Store))

        def is_passed(use: _Use, setting: Setting) -> bool:
            """As a number, or through a variable that holds nothing else."""
            given = keywords.get(use.knob.uses[0].parameter)
            if isinstance(given, ast.Name) and stores[given.id] == 1:
                given = next((value for target, value in pairs if ast.unparse(target) == given.id), None)
            return setting.how == "replace" and not setting.key and setting.node is given and bool(constant(given))

        return site if all(is_passed(u, u.place) for u in self._uses if isinstance(u.place, Setting)) else None

    def _in_variables(self, site: LaunchSite | None) -> list[tuple[_Use, ast.expr | ast.stmt]]:
        passed = [item.value for item in site.call.keywords] if site else []
        return [(u, u.place.node) for u in self._uses if isinstance(u.place, Setting) and u.place.node not in passed]


def config_in_row(knobs: Sequence[Knob], row: Mapping[str, object]) -> Config:
    """Reads a row of an earlier run, in whichever form it has."""
    config: Config = {}
    for key, value in row.items():
        for name, number in value.items() if isinstance(value, dict) else [(key, value)]:
            alike = [
                knob for knob in knobs if name in (knob.name, knob.uses[0].parameter, *(s.key for s in knob.settings))
            ]
            named = [knob for knob in alike if key in (knob.name, _launch_key(knob))] or alike
            if len(named) != 1 or type(number) is not int:
                raise InputError(f"the table's entry {name} is no knob of the code as it is now")
            config[named[0].name] = number
    return config


def _launch_key(knob: Knob) -> str:
    """Its kernel's name, where the file has several."""
    kernel, _, option = knob.name.rpartition(".")
    return (kernel or "launch") + "".join(option.partition("#")[1:])


def _write_setting(editor: SourceEditor, setting: Setting, get: str) -> None:
    def value(old: str) -> str:
        if setting.key:
            return f"{{**{old if old.isidentifier() else f'({old})'}, **{get}{{}})}}"
        if setting.how == "scale":
            return setting.scaled(old, f"{get}1)")
        return f"min({old}, {get}{old}))" if setting.how == "cap" else f"{get}{old})"

    node = setting.node
    if setting.how in ("replace", "cap", "scale"):
        editor.change(node, value)
    else:
        line = node.lineno if setting.how == "assign_before" else (node.end_lineno or 0) + 1
        editor.insert_above(line, f"{editor.indent(node)}{setting.variable} = {value(setting.variable)}\n")
