import ast
import enum
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from teco.records.profile import Launch
from teco.source.statements import root_name
from teco.tools.knobs import dicts
from teco.tools.knobs.edits import only_assigns
from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.settings import Setting
from teco.tools.knobs.syntax import assignments, bind, called, constant, last_word, names, parameters, reads, stored

_MAX_HOPS = 40
_BLOCK_NAME = re.compile("block|tile", re.IGNORECASE)


class KeyLookup(enum.IntEnum):
    """What became of the search for a key in a dict."""

    ABSENT = 0  # the code shows that the dict lacks it
    FOREIGN = 1  # the value is not the file's to choose
    FORCED = 2  # the code does not show the dict's keys, so the value is put in
    SHOWN = 3


@dataclass
class ValueOrigin:
    settings: list[Setting] = field(default_factory=list)
    aliases: set[str] = field(default_factory=set)  # the variables that carry the value on its way
    capped: bool = False  # the value is a limit: smaller inputs get smaller blocks

    def absorb(self, other: "ValueOrigin") -> None:
        self.settings += [setting for setting in other.settings if setting not in self.settings]
        self.aliases |= other.aliases
        self.capped |= other.capped


class ArgumentTracer:
    """Finds the edits that would set one kernel argument, and collects them in `origin`.

    `target` keeps its signature, and `launches` tell which callers matter.
    """

    def __init__(self, module: KernelModule, target: str, launches: Sequence[Launch], hops: int = 0) -> None:
        self.module, self.target, self.launches = module, target, launches
        self.origin = ValueOrigin()
        self._hops = hops

    def keyword(self, call: ast.Call, key: str) -> KeyLookup:
        """Of the dicts that the call unpacks, just one may hold the key."""
        tries = [self._try(item.value, key) for item in call.keywords if item.arg is None]
        best = max((entry for entry, _ in tries), default=KeyLookup.ABSENT)
        origins = [origin for entry, origin in tries if entry == best and best >= KeyLookup.FORCED]
        if len(origins) > 1:
            return KeyLookup.FOREIGN
        for origin in origins:
            self.origin.absorb(origin)
        return best

    def follow(self, value: ast.expr) -> bool:
        """False when the value is not the file's to choose, as a head size or a caller's argument is not."""
        self._hops += 1
        if self._hops > _MAX_HOPS:
            return False
        if isinstance(value, ast.Name):
            self.origin.aliases.add(value.id)
            return self._variable(value.id, self.module.statement(value))
        if isinstance(value, ast.Attribute):
            return self._class_constant(value.attr)
        if found := dicts.lookup(value):
            entry = self._entry(*found)
            default = value.args[1:] if isinstance(value, ast.Call) and entry == KeyLookup.ABSENT else []
            return entry >= KeyLookup.FORCED or any(map(self.follow, default))
        if isinstance(value, ast.Subscript):
            return self._is_table_entry(value) and self._set(Setting(value, "replace"))
        if isinstance(value, ast.Call) and called(value) == "constexpr" and value.args:
            return self.follow(value.args[0])
        if isinstance(value, ast.Call) and called(value) == "min" and len(value.args) == 2:
            return self._limit(value)
        if _rounds_up(value):
            self.origin.capped = True
            return self._set(Setting(value, "cap"))
        match value:
            case ast.Call(ast.Name("max"), [a, b]) if bool(constant(a)) != bool(constant(b)):  # a least size
                return self.follow(b if constant(a) else a)
            case ast.IfExp(_, a, b) if (constant(a) and _rounds_up(b)) or (constant(b) and _rounds_up(a)):
                return self._set(Setting(a if constant(a) else b, "replace"))  # larger inputs need what they get
            case ast.IfExp(_, a, b) if _is_capped(a) or _is_capped(b):
                return self._arms([a, b])
        return self._is_choice(value) and self._set(Setting(value, "replace"))

    def _arms(self, arms: Sequence[ast.expr]) -> bool:
        """Of a condition. One that only rounds a size up may have to cover it, and stays."""
        return all(self.follow(arm) for arm in arms if not _rounds_up(arm))

    def _limit(self, call: ast.Call) -> bool:
        self.origin.capped = True
        if caps := [item for item in call.args if not isinstance(item, ast.Call) and self._is_choice(item)]:
            return self._set(Setting(caps[0], "replace"))
        variables = [item for item in call.args if isinstance(item, ast.Name)]
        assigned = stored(self.module.statement(call))
        if narrowed := [item for item in variables if item.id in assigned]:  # BLOCK = min(limit, BLOCK)
            return self.follow(narrowed[0])
        if len(variables) == 1 and any(map(_rounds_up, call.args)):
            return self._set(Setting(variables[0], "replace"))
        return False

    def _variable(self, variable: str, statement: ast.stmt) -> bool:
        """Looks upwards from the statement for the last thing that assigned the variable."""
        for earlier in self.module.earlier(statement):
            if isinstance(earlier, ast.FunctionDef):
                if variable in parameters(earlier):
                    return self._parameter(earlier, variable)
            elif setters := [item for item in earlier if not _defines(item) and variable in stored(item)]:
                return self._assignment(variable, setters, earlier)
        return False

    def _assignment(self, variable: str, setters: list[ast.stmt], block: list[ast.stmt]) -> bool:
        last = setters[-1]
        for target, value in assignments(last):
            if isinstance(target, ast.Name) and target.id == variable:
                self.origin.aliases |= {last_word(other) for other, same in assignments(last) if same is value}
                return self.follow(value)
        # An if/elif chain, or one result of a helper.
        pairs = [pair for node in ast.walk(last) for pair in assignments(node) if variable in stored(pair[0])]
        values = [value for _, value in pairs]
        if values and all(called(value) == "min" and variable in names(value) for value in values):
            self.origin.capped = True  # if blocked: BLOCK = min(BLOCK, group)
            return self._variable(variable, last)
        if any(map(_is_capped, values)) and all(isinstance(target, ast.Name) for target, _ in pairs):
            return self._arms(values) and (dicts.always_rebinds(last, variable) or self._variable(variable, last))
        if not values or not all(self._is_choice(value) or self._is_tuple_of_choices(value) for value in values):
            return False
        between = [item for item in block[block.index(setters[0]) : block.index(last)] if item not in setters]
        replaceable = all(only_assigns(item, {variable}) for item in setters)
        replaceable = replaceable and not any(variable in names(item) for item in between)
        return self._set(Setting(last, "assign_after", variable, tuple(setters) if replaceable else ()))

    def _parameter(self, function: ast.FunctionDef, variable: str) -> bool:
        default = parameters(function)[variable]
        if self._is_target(function):
            # The signature is the callers' contract, so the value changes in the body.
            setting = Setting(_first(function), "assign_before", variable)
            if default is None and self._only_sizes_launches(function, variable):
                return self._set(replace(setting, overrides_caller=True))
            return bool(constant(default)) and self._set(setting)
        values = [bind(function, call).get(variable, default) for call in self.module.callers(function, self.launches)]
        return all(value is not None and self.follow(value) for value in dict.fromkeys(values or [default]))

    def _only_sizes_launches(self, function: ast.FunctionDef, variable: str) -> bool:
        """Whether an argument is named as a block size, and goes nowhere but into launches and their grids."""
        module = self.module
        sites = [site for site in module.sites if site.host is function]
        parts = [*(site.call for site in sites), *module.sources_of(function, [site.grid for site in sites])]
        allowed = {node for part in parts for node in ast.walk(part)}
        is_kept_apart = all(name in allowed for name in reads(function) if name.id == variable)
        return is_kept_apart and bool(_BLOCK_NAME.search(variable))

    def _entry(self, table: ast.expr, key: str) -> KeyLookup:
        """The value is set where the dict comes from, so that the host's other readers of it see the same."""
        self._hops += 1
        if self._hops > _MAX_HOPS:
            return KeyLookup.FOREIGN
        self.origin.aliases.add(key)
        if (parts := dicts.parts(table)) is not None:
            return self._last_of(parts, key)
        if isinstance(table, ast.Name):
            return self._dict_variable(table, key)
        return self._opaque_dict(table, key, self.module.scope(table))

    def _try(self, table: ast.expr, key: str) -> tuple[KeyLookup, ValueOrigin]:
        tracer = ArgumentTracer(self.module, self.target, self.launches, self._hops)
        return tracer._entry(table, key), tracer.origin

    def _last_of(self, parts: Sequence[dicts.Part], key: str) -> KeyLookup:
        result = KeyLookup.ABSENT
        for name, value in reversed(parts):
            if name == key:
                return KeyLookup.SHOWN if self.follow(value) else KeyLookup.FOREIGN
            if name is None:
                entry, origin = self._try(value, key)
                if entry >= KeyLookup.FORCED:
                    self.origin.absorb(origin)
                    return entry
                result = max(result, entry)
        return result

    def _dict_variable(self, name: ast.Name, key: str) -> KeyLookup:
        """Sets the entry after the last statement that may change it, and again before any reader above that."""
        variable, result, read = name.id, KeyLookup.ABSENT, True
        fallback = None  # `if not config: config = {...}`, before which there may be no dict
        for earlier in self.module.earlier(self.module.statement(name)):
            if isinstance(earlier, ast.FunctionDef):
                if variable in (*parameters(earlier), earlier.args.kwarg and earlier.args.kwarg.arg):
                    return max(result, self._dict_parameter(earlier, variable, key))
                continue
            for statement in reversed([item for item in earlier if not _defines(item)]):
                if read:
                    entry = self._dict_statement(statement, variable, key, fallback or statement)
                    if entry == KeyLookup.FOREIGN and result == KeyLookup.ABSENT:
                        return entry
                    result, read = max(result, entry), entry < KeyLookup.FORCED
                    if dicts.rebinding(statement, variable) and _shows_its_parts(statement, variable):
                        return result  # whatever it was built from has been followed
                if dicts.always_rebinds(statement, variable):
                    return result
                if dicts.consults(statement, variable, key):
                    read, fallback = True, None
                elif read and variable in stored(statement):
                    fallback = fallback or statement
        return max(result, self._opaque_dict(name, key, self.module.tree)) if read else result  # it is imported

    def _dict_statement(self, statement: ast.stmt, variable: str, key: str, place: ast.stmt) -> KeyLookup:
        given = dicts.values_given(statement, variable, key)
        if _shows_its_parts(statement, variable):
            whole = dicts.rebinding(statement, variable)
            return self._entry(whole, key) if whole else self._last_of(dicts.update(statement, variable), key)
        if not given:
            return KeyLookup.ABSENT
        shown = [value for value in given if value and called(value) != "setdefault"]
        if len(shown) == len(given) and not all(map(self._is_choice, shown)):
            return KeyLookup.SHOWN if all(map(self.follow, shown)) else KeyLookup.FOREIGN
        self._set(Setting(place, "assign_after", variable, key=key))
        return KeyLookup.SHOWN if any(given) else KeyLookup.FORCED

    def _dict_parameter(self, function: ast.FunctionDef, variable: str, key: str) -> KeyLookup:
        if self._is_target(function):
            return KeyLookup.FOREIGN
        callers = self.module.callers(function, self.launches)
        if not callers:  # a method, or an autograd function's forward
            if parameters(function).get(variable):
                return KeyLookup.FOREIGN  # its default need not be a dict
            self._set(Setting(_first(function), "assign_before", variable, key=key))
            return KeyLookup.FORCED
        if variable not in parameters(function):
            keywords = ([(item.arg, item.value) for item in call.keywords] for call in callers)
            return max(self._last_of(parts, key) for parts in keywords)
        values = [bind(function, call).get(variable, parameters(function)[variable]) for call in callers]
        return max(self._entry(value, key) if value else KeyLookup.FOREIGN for value in values)

    def _opaque_dict(self, table: ast.expr, key: str, scope: ast.AST) -> KeyLookup:
        """A dict that no variable of this file holds. The scope may look the entry up in the same expression."""
        host = self.module.scope(table)
        arguments = parameters(host) if isinstance(host, ast.FunctionDef) and self._is_target(host) else {}
        if root_name(table) in arguments.keys() - {"self"}:
            return KeyLookup.FOREIGN
        lookups = [(node, found) for node in ast.walk(scope) if (found := dicts.lookup(node)) and found[1] == key]
        for node, (other, _) in lookups:
            if isinstance(node, ast.expr) and ast.dump(other) == ast.dump(table):
                self._set(Setting(node, "replace"))
        if all(other is not table for _, (other, _) in lookups):
            self._set(Setting(table, "replace", key=key))
        return KeyLookup.FORCED

    def _class_constant(self, name: str) -> bool:
        """`self.BLOCK` or `Kernel.BLOCK`, when a class body is the only place that sets it."""
        pairs = [pair for node in self.module.parents for pair in assignments(node)]
        classes = [node for node in self.module.parents if isinstance(node, ast.ClassDef)]
        in_class = [pair for node in classes for statement in node.body for pair in assignments(statement)]
        values = [value for target, value in in_class if last_word(target) == name]
        if len(values) != 1 or any(isinstance(target, ast.Attribute) and target.attr == name for target, _ in pairs):
            return False
        self.origin.aliases.add(name)
        return self.follow(values[0])

    def _is_table_entry(self, entry: ast.Subscript) -> bool:
        """`sizes[dtype]` from a dict in the file, when nothing else looks the same entry up."""
        table: ast.expr = entry
        while isinstance(table, ast.Subscript):
            table = table.value
        scope, name = self.module.scope(entry), last_word(table)
        defined = self.module.sole_value(scope, name) or self.module.sole_value(self.module.tree, name)
        lookups = [node for node in ast.walk(scope) if isinstance(node, ast.Subscript)]
        return isinstance(defined, ast.Dict) and list(map(ast.dump, lookups)).count(ast.dump(entry)) == 1

    def _is_choice(self, value: ast.expr) -> bool:
        """A number, a choice among numbers, or the answer of one of the file's own helpers."""
        match value:
            case ast.IfExp(body=body, orelse=orelse):
                return all(self._is_choice(self.module.resolved(arm)) for arm in (body, orelse))
            case ast.Call(func=ast.Name(id=helper)) if helper in self.module.functions:
                return True
        return bool(constant(value))

    def _is_tuple_of_choices(self, value: ast.expr) -> bool:
        """As in `m, n = tile`, where every branch has given `tile` numbers."""
        match value:
            case ast.Name(name):
                values = self.module.values_of(self.module.scope(value), name)
                tuples = [each for each in values if isinstance(each, ast.Tuple | ast.IfExp)]
                return bool(values) and tuples == values and all(map(self._is_tuple_of_choices, tuples))
            case ast.IfExp(_, body, orelse):
                return self._is_tuple_of_choices(body) and self._is_tuple_of_choices(orelse)
        return isinstance(value, ast.Tuple) and all(map(constant, value.elts))

    def _is_target(self, function: ast.FunctionDef) -> bool:
        return self.module.name_of(function) == self.target

    def _set(self, setting: Setting) -> bool:
        if setting not in self.origin.settings:
            self.origin.settings.append(setting)
        return True


def _first(function: ast.FunctionDef) -> ast.stmt:
    return function.body[min(len(function.body) - 1, ast.get_docstring(function) is not None)]


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _shows_its_parts(statement: ast.stmt, variable: str) -> bool:
    """Whether it builds or extends the dict from nothing but entries and other variables."""

    def plain(parts: Iterable[dicts.Part]) -> bool:
        merged = [value for key, value in parts if key is None and not isinstance(value, ast.Name)]
        return all((inner := dicts.parts(value)) is not None and plain(inner) for value in merged)

    whole = [(None, value) for target, value in assignments(statement) if getattr(target, "id", None) == variable]
    parts = [*whole, *dicts.update(statement, variable)]
    return bool(parts) and plain(parts) and all(called(value) != "setdefault" for _, value in parts)


def _rounds_up(value: ast.expr) -> bool:
    if isinstance(value, ast.Call) and called(value) == "max":
        return any(map(_rounds_up, value.args))
    return "power_of_2" in called(value) or "power_of_two" in called(value)


def _is_capped(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and called(value) == "min" and any(map(_rounds_up, value.args))
