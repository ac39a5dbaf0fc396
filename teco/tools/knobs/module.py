import ast
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from teco.records.profile import CaseProfile, Launch
from teco.source.parsing import parse
from teco.tools.knobs import syntax
from teco.tools.knobs.dicts import dict_items


@dataclass(frozen=True)
class LaunchSite:
    """One `kernel[grid](...)`, or a `kernel.warmup(...)` whose result is launched."""

    kernel: ast.FunctionDef
    call: ast.Call
    grid: ast.expr
    host: ast.FunctionDef | ast.Module
    compiled_launch: ast.Call | None = None  # where `call` is the warmup, which settles the constants and options

    @property
    def arguments(self) -> dict[str, ast.expr]:
        return syntax.bind(self.kernel, self.call)

    @property
    def spelt_out(self) -> bool:
        """False when `*` or `**` hides some of the arguments, or another call repeats them."""
        starred = any(isinstance(value, ast.Starred) for value in self.call.args)
        return not starred and not self.compiled_launch and all(item.arg for item in self.call.keywords)

    def made(self, launch: Launch) -> bool:
        return leads_to(self.compiled_launch or self.call, launch) and launch.kernel.function == self.kernel.name


class KernelModule:
    """A parsed kernel file: its kernels, its launch sites, and what its variables hold."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tree = parse(source)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        functions = syntax.find_all(self.tree, ast.FunctionDef)
        self.functions = {function.name: function for function in functions}
        self.kernels = {function.name: function for function in functions if decorator(function, "jit")}
        self.sites = sorted(self._sites(), key=lambda site: site.call.lineno)

    @functools.cached_property
    def global_names(self) -> set[str]:
        """The functions and imports of the top level."""
        imports = [node for node in syntax.find_all(self.tree, ast.alias) if self.scope(node) is self.tree]
        defined = {node.name for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        return defined | {node.asname or node.name.partition(".")[0] for node in imports}

    def _sites(self) -> Iterator[LaunchSite]:
        for call in syntax.find_all(self.tree, ast.Call):
            # Either `kernel[grid](...)`, or `launch = kernel[grid]` and then `launch(...)`.
            launcher = call.func
            if isinstance(launcher, ast.Name) and launcher.id not in self.functions:
                launcher = self.sole_value(self.scope(call), launcher.id) or launcher
            if isinstance(launcher, ast.Subscript):
                named = launcher.value
                if isinstance(named, ast.Call) and named.args:  # wrap_triton(kernel)[grid]
                    named = named.args[0]
                if kernel := self.kernels.get(syntax.last_word(named)):
                    yield LaunchSite(kernel, call, launcher.slice, self.scope(call))
                    continue
                match self.sole_value(self.scope(call), named.id) if isinstance(named, ast.Name) else None:
                    case ast.Call(ast.Attribute(ast.Name(name), "warmup")) as warmup if name in self.kernels:
                        yield LaunchSite(self.kernels[name], warmup, launcher.slice, self.scope(call), call)

    def launched(self, profiles: Sequence[CaseProfile] | None) -> dict[LaunchSite, list[Launch]]:
        """The sites that the profiles show at work, with their launches. Without profiles, all sites."""
        if profiles is None:
            return {site: [] for site in self.sites}
        launches = [launch for profile in profiles for launch in profile.launches]
        made = {site: [launch for launch in launches if site.made(launch)] for site in self.sites}
        return {site: launches for site, launches in made.items() if launches}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def may_become(self, source: str, editable: Collection[str], target: str) -> bool:
        """Whether `source` changes only these functions and classes, and the target. With none, any may."""
        if not editable:
            return True
        kept = set(map(ast.dump, parse(source).body))
        definitions = [item for item in self.tree.body if isinstance(item, ast.FunctionDef | ast.ClassDef)]
        return all(item.name in (*editable, target) or ast.dump(item) in kept for item in definitions)

    def name_of(self, function: ast.FunctionDef) -> str:
        """As a target is named: a method with its class."""
        owner = self.parents[function]
        return f"{owner.name}.{function.name}" if isinstance(owner, ast.ClassDef) else function.name

    def scope(self, node: ast.AST) -> ast.FunctionDef | ast.Module:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, ast.FunctionDef)), self.tree)

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The statement and its siblings."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]) if isinstance(value, list))
        return next(field for field in fields if statement in field)

    def callers(self, function: ast.FunctionDef, launches: Sequence[Launch] = ()) -> list[ast.Call]:
        """If some of them led to the launches, only those."""
        every = [call for call in syntax.find_all(self.tree, ast.Call) if syntax.is_variable(call.func, function.name)]
        return [call for call in every if any(leads_to(call, launch) for launch in launches)] or every

    def helpers(self, node: ast.AST) -> list[ast.FunctionDef]:
        """The file's own Triton functions that the code calls, at any depth."""
        found = [node]
        for caller in found:
            callees = {self.kernels[syntax.called(call)] for call in syntax.calls(caller, *self.kernels)}
            found += callees.difference(found)
        return [each for each in found[1:] if isinstance(each, ast.FunctionDef)]

    def earlier(self, statement: ast.stmt) -> Iterator[list[ast.stmt] | ast.FunctionDef]:
        """Outwards from the statement: what precedes it in each block, and each function around it."""
        for outer in (statement, *self.ancestors(statement)):
            if isinstance(outer, ast.FunctionDef) and outer is not statement:
                yield outer
            if isinstance(outer, ast.stmt):
                block = self.block(outer)
                # A function sees the module's constants even when they come after it.
                late = block is self.tree.body and outer is not statement
                yield block if late else block[: block.index(outer)]

    def sole_value(self, scope: ast.AST, variable: str) -> ast.expr | None:
        """What the variable holds, if it is assigned just once."""
        match self.values_of(scope, variable):
            case [ast.expr() as value] if _is_assigned_once(scope, variable):
                return value
        return None

    def values_of(self, scope: ast.AST, variable: str) -> list[ast.AST]:
        """All that the scope assigns to the variable."""
        return _definitions(scope).get(variable, [])

    def values_and_updates(self, scope: ast.AST, variable: str) -> list[ast.AST]:
        """Also the statements that change it in place, such as `+=`."""
        return [*self.values_of(scope, variable), *_updates(scope).get(variable, [])]

    def sources_of(self, scope: ast.AST, roots: Iterable[ast.AST]) -> list[ast.AST]:
        """The given expressions, and all that the scope's assignments and updates feed into them."""
        found = list(roots)
        for node in found:
            for variable in sorted(syntax.names(node)):
                found += [value for value in self.values_and_updates(scope, variable) if value not in found]
        return found

    def divisors(self, scope: ast.AST, root: ast.AST) -> set[str]:
        """The variables that make the expression smaller as they grow. What a divisor is divided by is not followed."""
        found: set[str] = set()
        pending, seen = [(root, False)], set()
        while pending:
            node, below = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            if parts := syntax.division(node):
                pending += [(parts[0], True)] if below else [(parts[0], False), (parts[1], True)]
                continue
            pending += [(child, below) for child in ast.iter_child_nodes(node)]
            if name := syntax.mentioned(node):
                found |= {name} if below else set()
                values = self.values_of(scope, name)
                pending += [(value, below) for value in values if self._may_reach(value, node, scope)]
        return found

    def grid_axes(self, site: LaunchSite) -> list[tuple[int, ast.expr]]:
        """The sizes that the host may give the grid, each with its axis."""
        grids = self.sources_of(site.host, [site.grid])
        tuples = [each for grid in grids for each in syntax.find_all(grid, ast.Tuple) if len(each.elts) <= 3]
        return [pair for each in tuples for pair in enumerate(each.elts)]

    def grid_divisors(self, site: LaunchSite) -> set[str]:
        """Also of a grid that the host's callers work out and pass in."""
        found = self.divisors(site.host, site.grid)
        if isinstance(site.host, ast.FunctionDef):
            feeding = {name for node in self.sources_of(site.host, [site.grid]) for name in syntax.names(node)} - found
            for call in self.callers(site.host):
                for passed in (value for name, value in syntax.bind(site.host, call).items() if name in feeding):
                    found |= self.divisors(self.scope(call), passed)
        return found

    def _may_reach(self, value: ast.AST, reader: ast.AST, scope: ast.AST) -> bool:
        """Later and overwritten assignments count only for a reader that runs later, such as a lambda."""
        outers = itertools.takewhile(lambda outer: outer is not scope, self.ancestors(reader))
        deferred = any(isinstance(outer, ast.Lambda | ast.FunctionDef) for outer in outers)
        last = self.definition(reader) if isinstance(reader, ast.Name) else None
        since = self.statement(last).lineno if isinstance(last, ast.expr) else 0
        return deferred or since <= self.statement(value).lineno < self.statement(reader).lineno

    def definition(self, name: ast.Name) -> ast.expr | ast.For | ast.FunctionDef | None:
        """What a local variable holds where it is read: a value, a loop's counter, or a parameter.

        None when that depends on the path taken.
        """
        statement = self.statement(name)
        for outer in (statement, *self.ancestors(statement)):
            if isinstance(outer, ast.FunctionDef):
                return outer if name.id in syntax.parameters(outer) else None
            if not isinstance(outer, ast.stmt):
                return None
            in_body = outer is not statement or isinstance(outer, ast.While)
            if in_body and isinstance(outer, ast.For | ast.While) and name.id in syntax.stored(outer):
                counts = isinstance(outer, ast.For) and syntax.last_word(outer.target) == name.id
                stored_once = syntax.stored(outer).count(name.id) == 1
                return outer if isinstance(outer, ast.For) and counts and stored_once else None
            block = self.block(outer)
            for earlier in reversed(block[: block.index(outer)]):
                if name.id in syntax.stored(earlier):
                    pairs = syntax.assignments(earlier)
                    return next((value for target, value in pairs if syntax.last_word(target) == name.id), None)
        return None

    def resolved(self, node: ast.expr) -> ast.expr:
        """The expression itself, or the one that a variable stands for."""
        while isinstance(node, ast.Name) and isinstance(value := self.definition(node), ast.expr):
            node = value
        return node


def leads_to(call: ast.Call, launch: Launch) -> bool:
    """Whether the launch happened inside this call. Without frames, any launch may have."""
    lines = range(call.lineno, (call.end_lineno or 0) + 1)
    return not launch.chain or any(frame.line in lines for frame in launch.chain)


def decorator(function: ast.FunctionDef, word: str) -> ast.expr | None:
    """Packages wrap Triton's decorators under names such as `cached_autotune`."""
    spelt = {item: syntax.called(item) or syntax.last_word(item) for item in function.decorator_list}
    return next((item for item, name in spelt.items() if name == word or name.endswith(f"_{word}")), None)


def constexprs(kernel: ast.FunctionDef) -> list[str]:
    return [item.arg for item in kernel.args.args if item.annotation and "constexpr" in ast.unparse(item.annotation)]


def heuristics(kernel: ast.FunctionDef) -> dict[str, ast.expr]:
    """The functions that `@triton.heuristics` computes arguments with."""
    found: dict[str, ast.expr] = {}
    for item in kernel.decorator_list:
        if isinstance(item, ast.Call) and syntax.called(item) == "heuristics":
            for table in [*item.args, *(keyword.value for keyword in item.keywords)]:
                found |= dict_items(table)
    return found


@functools.lru_cache(maxsize=512)
def _definitions(scope: ast.AST) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    for node in scope.body if isinstance(scope, ast.Module) else ast.walk(scope):
        for target, value in syntax.assignments(node):
            for variable in syntax.stored(target):
                found.setdefault(variable, []).append(value)
        if isinstance(node, ast.FunctionDef) and node is not scope:
            found.setdefault(node.name, []).append(node)
    return found


@functools.lru_cache(maxsize=256)
def _updates(scope: ast.AST) -> dict[str, list[ast.AugAssign]]:
    found: dict[str, list[ast.AugAssign]] = {}
    for node in scope.body if isinstance(scope, ast.Module) else ast.walk(scope):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.setdefault(node.target.id, []).append(node)
    return found


def _is_assigned_once(scope: ast.AST, variable: str) -> bool:
    """Whether one whole assignment is all that ever sets it: no loop, `+=`, unpacking or parameter."""
    if isinstance(scope, ast.FunctionDef) and variable in [item.arg for item in scope.args.args]:
        return False
    targets = (target for node in ast.walk(scope) for target, _ in syntax.assignments(node))
    return any(syntax.is_variable(target, variable) for target in targets) and syntax.stored(scope).count(variable) == 1
