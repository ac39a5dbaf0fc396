"""Finds the knobs of a source, and leaves out the constants that the result depends on.

A block size may be tuned only if something makes up for a change in it: the grid or a loop must shrink as
it grows. That rules out head sizes and blocks that have to cover a row. What is left goes to verification.
"""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from teco.records.profile import CaseProfile, Launch
from teco.tools.knobs.autotune import LAUNCH_OPTIONS, Autotuner, autotuner
from teco.tools.knobs.descriptors import descriptor_blocks
from teco.tools.knobs.footprint import Footprint, footprint
from teco.tools.knobs.knob import Kind, Knob, Knobs, KnobUse
from teco.tools.knobs.module import KernelModule, LaunchSite, constexprs, decorator, heuristics
from teco.tools.knobs.settings import Setting
from teco.tools.knobs.sm_grids import programs_per_sm
from teco.tools.knobs.syntax import (
    argument,
    called,
    calls,
    constant,
    divisions,
    find_all,
    last_word,
    names,
    parameters,
    stored,
)
from teco.tools.knobs.tracing import ArgumentTracer, KeyLookup, ValueOrigin

_WARPS = (1, 2, 4, 8, 16, 32)
_STAGES = (1, 2, 3, 4, 5, 6, 7, 8)
_GROUPS = (1, 2, 4, 8, 16, 32)
_REPEATS = (1, 2, 4, 8, 16, 32, 64)
_SPLITS = (*_REPEATS, 128, 256)
_DOT_SIZES = (16, 32, 64, 128, 256, 512)  # tl.dot takes nothing smaller
_BLOCK_SIZES = tuple(2**power for power in range(16))


def find_knobs(
    source: str | KernelModule,
    profiles: Sequence[CaseProfile] | None = None,
    target: str = "",
    editable: Collection[str] = (),
) -> Knobs:
    """The knobs of the launches in `profiles`, or of all launches. `target` keeps its signature."""
    module = source if isinstance(source, KernelModule) else KernelModule(source)
    launched = module.launched(profiles)
    tuners: dict[ast.FunctionDef, Autotuner | None] = {}
    readers = []
    for site, launches in launched.items():
        tuner = tuners.setdefault(site.kernel, autotuner(module, site, launches))
        readers.append(_SiteReader(module, site, launches, tuner, target))
    found = [_with_seen_values(knob, reader.launches) for reader in readers for knob in reader.knobs()]
    fixed = {setting for reader in readers for setting in reader.fixed}
    left_alone = [*(text for reader in readers for text in reader.left_alone), *_unseen(launched, profiles or ())]
    footprints = {reader.site: reader.body for reader in readers}
    autotuned = {tuner: tuner.chosen for tuner in tuners.values() if tuner}
    knobs = [knob for knob in _merge(found) if fixed.isdisjoint(knob.settings) and len(knob.values) > 1]
    named = _named(knobs, qualify=len({site.kernel for site in module.sites}) > 1)
    every = Knobs(module, named, footprints, autotuned)
    if editable:

        def is_editable(knob: Knob) -> bool:
            ends = (knob.values[0], knob.values[-1])
            return all(module.may_become(every.apply({knob.name: end}), editable, target) for end in ends)

        named = tuple(filter(is_editable, named))
        if excluded := [knob.name for knob in every.knobs if knob not in named]:
            left_alone.append(f"the spec's `edit` list excludes the code that sets {', '.join(excluded)}")
    divisible = tuple(dict.fromkeys(_divisible(named)))
    return replace(every, knobs=named, divisible=divisible, left_alone=tuple(dict.fromkeys(left_alone)))


def _unseen(sites: Collection[LaunchSite], profiles: Sequence[CaseProfile]) -> Iterator[str]:
    for launch in (launch for profile in profiles for launch in profile.launches):
        if not any(site.made(launch) for site in sites):
            name = launch.kernel.function
            yield f"the code that is searched does not both define {name} and launch it as `{name}[grid](...)`"


class _SiteReader:
    """Finds the knobs of one launch site."""

    def __init__(
        self, module: KernelModule, site: LaunchSite, launches: list[Launch], tuner: Autotuner | None, target: str
    ) -> None:
        self.module, self.site, self.launches, self.tuner, self.target = module, site, launches, tuner, target
        self.body: Footprint = footprint(site.kernel, module.kernels, descriptor_blocks(module, site, tuner))
        self.left_alone: list[str] = []
        self.fixed: set[Setting] = set()  # these must stay, even where another kernel could do with less

    def knobs(self) -> Iterator[Knob]:
        own = (parameter for parameter in constexprs(self.site.kernel) if parameter not in LAUNCH_OPTIONS)
        constants = list(filter(None, map(self._constant, own)))
        yield from constants
        if knob := programs_per_sm(self.module, self.site, self.launches):
            yield knob
        yield from self._option("num_warps", _WARPS)
        # Triton pipelines only the loads that feed a dot in a loop, unless the loop itself asks for more.
        has_dot_loop = any(dot.loops for dot in self.body.dots) and not self._loops_set_their_stages(constants)
        if has_dot_loop or "num_stages" in parameters(self.site.kernel):
            yield from self._option("num_stages", _STAGES)

    def _loops_set_their_stages(self, constants: Sequence[Knob]) -> bool:
        """Whether each innermost loop does, by a number or a knob, so that the launch's value changes nothing."""
        kernel, tuned = self.site.kernel, {knob.name for knob in constants}
        helpers = [self.module.kernels[called(call)] for call in calls(kernel, *self.module.kernels)]
        loops = [loop for function in (kernel, *helpers) for loop in find_all(function, ast.For)]
        loops = [loop for loop in loops if called(loop.iter) != "static_range"]
        stages = [_own_stages(loop) for loop in loops if {*find_all(loop, ast.For)} & {*loops} == {loop}]
        return bool(stages) and all(each and (constant(each) or last_word(each) in tuned) for each in stages)

    def _constant(self, parameter: str) -> Knob | None:
        origin = self._origin(parameter)
        if origin is None:
            if parameter in self.body.block_sizes:
                self._leave(parameter, "follows from the arguments, or from code that TECO cannot trace")
            return None
        use, settings = self._use(parameter, origin)
        if self._borrows_its_size(use, origin):
            own = Setting(self.site.arguments[parameter], "replace")
            return Knob(parameter, "tile", _DOT_SIZES, (replace(use, divides_grid=False),), (own,))
        tuner = None if settings else self.tuner
        is_block = parameter in self.body.block_sizes or (self.body.hidden_blocks and use.divides_grid)
        if settings and parameter in self.body.loop_steps and self._is_grid_axis(origin):
            if any(origin.aliases & names(each) for each in self._result_allocations()):
                self._leave(parameter, "is a size of the result")
                return None
            return Knob(
                parameter, "tile", _SPLITS, (replace(use, multiplies_grid=True),), settings, capped=origin.capped
            )
        made_up_for = use.divides_grid or (is_block and (use.trip_counts or parameter in self.body.loop_steps))
        # A loop may also carry a reduction on, as a scan does, so there only the caller's own value is suspect.
        is_suspect = parameter not in self.body.loop_steps or any(each.overrides_caller for each in settings)
        if is_block and made_up_for and is_suspect and self._groups_values(parameter):
            self.fixed.update(settings)
            self._leave(parameter, "is the size of a group whose values depend on each other")
            return None
        if made_up_for and not self._host_relies_on(origin):
            in_dot = any(parameter == last_word(size) for dot in self.body.dots for size in (dot.m, dot.k, dot.n))
            in_dot |= self.body.hidden_blocks and bool(self.body.dots)
            values = _DOT_SIZES if in_dot else _BLOCK_SIZES if is_block else _REPEATS
            return Knob(parameter, "tile", values, (use,), settings, tuner, origin.capped)
        if is_block:
            self.fixed.update(settings)
            why = "is relied on by the host" if made_up_for else "shortens neither the grid nor a loop"
            self._leave(parameter, why)
        elif self._orders_programs(parameter):
            return Knob(parameter, "group", _GROUPS, (use,), settings, tuner)
        elif parameter in map(last_word, filter(None, map(_own_stages, find_all(self.site.kernel, ast.For)))):
            return Knob(parameter, "num_stages", _STAGES, (use,), settings, tuner)
        return None

    def _groups_values(self, parameter: str) -> bool:
        """Whether each lane's result depends on a reduction over the block, as in blockwise quantisation.

        The checks cannot be relied on here: on random values, another group size changes little.
        """
        module, kernel = self.module, self.site.kernel

        def spans(node: ast.AST | None) -> bool:
            return isinstance(node, ast.expr) and any(parameter in names(s) for s in self.body.shape_of.get(node, ()))

        values = [value for store in calls(kernel, "store") if spans(value := argument(store, 1, "value")) and value]
        sources = module.sources_of(kernel, values)
        for source in sources:
            sources += {module.kernels[called(each)] for each in calls(source, *module.kernels)}.difference(sources)
        reductions = [call for source in sources for call in calls(source, "sum", "max", "min", "reduce")]
        return any(not spans(call) and any(map(spans, ast.walk(call))) for call in reductions)

    def _borrows_its_size(self, use: KnobUse, origin: ValueOrigin) -> bool:
        """Whether a dot's side that only steps a loop gets the other side's variable, as in `BLOCK_N=BLOCK`."""
        parameter, steps = use.parameter, self.body.loop_steps
        if parameter not in steps or parameter not in self.site.arguments or use.trip_counts or origin.capped:
            return False
        sides = [{last_word(dot.m), last_word(dot.n)} for dot in self.body.dots]
        others = {side for pair in sides if parameter in pair for side in pair} - steps
        origins = filter(None, map(self._origin, others.intersection(constexprs(self.site.kernel))))
        return any(set(origin.settings) & set(other.settings) for other in origins)

    def _is_grid_axis(self, origin: ValueOrigin) -> bool:
        """Whether the value counts programs, as it does where they share a loop."""
        axes = [size for _, size in self.module.grid_axes(self.site)]
        axes += [axis.right for axis in axes if isinstance(axis, ast.BinOp) and isinstance(axis.op, ast.Mult)]
        return any(last_word(axis) in origin.aliases for axis in axes)

    def _origin(self, parameter: str) -> ValueOrigin | None:
        if computed := heuristics(self.site.kernel).get(parameter):
            return ValueOrigin([Setting(computed, "heuristic")])
        if self.tuner and parameter in self.tuner.keys:
            return ValueOrigin()
        tracer = ArgumentTracer(self.module, self.target, self.launches)
        value = self.site.arguments.get(parameter)
        if value is None:
            entry = tracer.keyword(self.site.call, parameter)
            if entry >= KeyLookup.FORCED:
                return tracer.origin
            starred = any(isinstance(item, ast.Starred) for item in self.site.call.args)
            value = parameters(self.site.kernel)[parameter] if entry == KeyLookup.ABSENT and not starred else None
        return tracer.origin if value and tracer.follow(value) else None

    def _leave(self, parameter: str, why: str) -> None:
        self.left_alone.append(f"{parameter} of {self.site.kernel.name} {why}")

    def _use(self, parameter: str, origin: ValueOrigin) -> tuple[KnobUse, tuple[Setting, ...]]:
        module, site = self.module, self.site
        aliases = origin.aliases | {parameter}
        # `kernel[(cdiv(n, 1024),)](..., BLOCK=1024)` says the same thing twice.
        literal = constant(site.arguments.get(parameter))
        grid_literals = [
            Setting(divisor, "replace")
            for node in module.sources_of(site.host, [site.grid])
            for dividend, divisor in divisions(node)
            if literal and constant(divisor) == literal and self._tiles(parameter, dividend)
        ]
        bounds = {name for loop in self.body.loops for bound in (loop.start, loop.stop) for name in names(bound)}
        trip_counts = [
            name
            for name, value in site.arguments.items()
            if name in bounds and name not in self.body.block_sizes and aliases & module.divisors(site.host, value)
        ]
        divides_grid = bool(grid_literals or aliases & module.grid_divisors(site))
        return KnobUse(site, parameter, divides_grid, tuple(trip_counts)), (*origin.settings, *grid_literals)

    def _tiles(self, parameter: str, length: ast.expr) -> bool:
        """Whether the host's `length` is what the kernel cuts into blocks of `parameter`."""
        span = self.body.spans.get(parameter)
        passed = self.site.arguments.get(last_word(span)) if span else None
        literals = [constant(value) for value in self.site.arguments.values()]
        unique = literals.count(constant(self.site.arguments[parameter])) == 1
        return unique or (passed is not None and ast.dump(passed) == ast.dump(length))

    def _host_relies_on(self, origin: ValueOrigin) -> bool:
        """Whether the host relies on the value: it refuses longer rows, or shapes its result by it."""
        host, aliases = self.site.host, origin.aliases
        raising = [node for node in ast.walk(host) if isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)]
        if origin.capped and any(aliases & names(check.test) for check in raising):
            return True
        return any(aliases & self.module.divisors(host, allocation) for allocation in self._result_allocations())

    def _result_allocations(self) -> list[ast.expr]:
        host = self.site.host
        if not isinstance(host, ast.FunctionDef) or self.module.name_of(host) != self.target:
            return []
        results = [node.value for node in ast.walk(host) if isinstance(node, ast.Return) and node.value]
        variables = [
            item for result in results for item in (result.elts if isinstance(result, ast.Tuple) else [result])
        ]
        values = [self.module.sole_value(host, item.id) for item in variables if isinstance(item, ast.Name)]
        return [value for value in values if value and called(value) in ("empty", "zeros", "full")]

    def _orders_programs(self, parameter: str) -> bool:
        users = calls(self.site.kernel, "min", "minimum", "swizzle2d", *self.module.kernels)
        passed = any(last_word(item) == parameter for call in users for item in call.args)
        return passed and bool(self.body.dots) and bool(re.search(r"group(_size)?_?[mn]\b|swizzle", parameter, re.I))

    def _option(self, option: Kind, values: tuple[int, ...]) -> Iterator[Knob]:
        knob = Knob(option, option, values, (KnobUse(self.site, option),))
        if computed := heuristics(self.site.kernel).get(option):
            yield replace(knob, settings=(Setting(computed, "heuristic"),))
        elif self.tuner:
            yield replace(knob, autotuner=self.tuner)
        elif decorator(self.site.kernel, "autotune") or any(launch.autotuned for launch in self.launches):
            self._leave(option, "is set by an autotuner whose list is not an argument of its decorator")
        elif given := self.site.arguments.get(option):
            yield replace(knob, settings=(Setting(self._own_value(given), "replace"),))
        else:
            tracer = ArgumentTracer(self.module, self.target, self.launches)
            if tracer.keyword(self.site.call, option) == KeyLookup.FOREIGN:
                self._leave(option, "may be in a `**` argument that comes from the caller, or that TECO cannot trace")
            else:
                yield replace(knob, settings=tuple(tracer.origin.settings))

    def _own_value(self, given: ast.expr) -> ast.expr:
        """The value of a variable that exists for this argument alone, or else the argument."""
        host = self.site.host
        if isinstance(given, ast.Name) and (value := self.module.sole_value(host, given.id)):
            mentions = sum(isinstance(node, ast.Name) and node.id == given.id for node in ast.walk(host))
            if mentions == 2 and stored(self.module.statement(value)) == [given.id]:
                return value
        return given


def _own_stages(loop: ast.For) -> ast.expr | None:
    return argument(loop.iter, 3, "num_stages") if isinstance(loop.iter, ast.Call) else None


def _with_seen_values(knob: Knob, launches: list[Launch]) -> Knob:
    seen = {value for launch in launches if (value := knob.uses[0].seen_in(launch))}
    return replace(knob, values=tuple(sorted({*knob.values, *seen})))


def _merge(knobs: list[Knob]) -> list[Knob]:
    """Arguments that are set in one place are one knob."""
    merged: list[Knob] = []
    for knob in knobs:
        for other in [other for other in merged if _places(other) & _places(knob)]:
            merged.remove(other)
            knob = replace(
                other,
                values=tuple(value for value in other.values if value in knob.values),
                uses=other.uses + knob.uses,
                settings=tuple(dict.fromkeys(other.settings + knob.settings)),
            )
        merged.append(knob)
    return merged


def _places(knob: Knob) -> set[object]:
    if knob.autotuner:
        return {(knob.autotuner.decorator, knob.uses[0].parameter)}
    return {(setting.node, setting.variable, setting.key) for setting in knob.settings}


def _named(knobs: list[Knob], qualify: bool) -> tuple[Knob, ...]:
    taken: Counter[str] = Counter()
    named = []
    for knob in sorted(knobs, key=lambda knob: knob.uses[0].site.call.lineno):
        name = f"{knob.uses[0].site.kernel.name}.{knob.name}" if qualify else knob.name
        taken[name] += 1
        named.append(replace(knob, name=name if taken[name] == 1 else f"{name}#{taken[name]}"))
    return tuple(named)


def _divisible(knobs: tuple[Knob, ...]) -> Iterator[tuple[str, str]]:
    """From `BLOCK // SUB_BLOCK` and `BLOCK % SUB_BLOCK`, in the host or in the kernel."""
    uses = [(knob.name, use) for knob in knobs if knob.kind == "tile" for use in knob.uses]
    for site in dict.fromkeys(use.site for _, use in uses):
        in_kernel = {use.parameter: name for name, use in uses if use.site is site}
        in_host = {last_word(value): in_kernel[key] for key, value in site.arguments.items() if key in in_kernel}
        for scope, known in ((site.kernel, in_kernel), (site.host, in_host)):
            for node in ast.walk(scope):
                match node:
                    case ast.BinOp(ast.Name(id=a), ast.FloorDiv() | ast.Mod(), ast.Name(id=b)) if {a, b} <= set(known):
                        yield known[a], known[b]
