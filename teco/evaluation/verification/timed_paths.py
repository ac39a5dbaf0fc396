"""Finds small calls that take a candidate down the same path as a timed call, where no planned check does.

A fast path behind `if rows > 128 and cols % 128 == 0` is what gets timed, but a shrunk call seldom reaches it.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from teco.evaluation.verification.checks import LARGEST, MEDIUM, Check
from teco.evaluation.verification.judging import CheckOutcome
from teco.evaluation.verification.sizing import DryRun, SizeModel, Sizes
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs, Observation, Probe
from teco.records.kernel import GRID_AXIS
from teco.records.text import one_line
from teco.records.verdict import Tier
from teco.records.workload import Case, Workload
from teco.source.outline import Outline
from teco.source.parsing import parse

_MOST_ELEMENTS = 2**24  # of a call that is compared because no smaller one takes the path
_MOST_SEARCHES = 6  # for all of a path's numbers at once. A size that is compiled in costs a compile for each try


@dataclass(frozen=True)
class _PathStep:
    """One thing that a call does. Of most numbers only "above 1" matters, as for a split count or a grid's axis."""

    kind: Literal["line", "kernel", "flag", "above one", "literal", "grid"]
    kernel: str = ""
    name: str = ""
    value: bool | int | str = ""

    def __str__(self) -> str:
        setting = " above 1" if self.kind == "above one" else f"={one_line(repr(self.value), 40)}"
        words = {"line": f"line {self.value}", "kernel": self.kernel}
        return words.get(self.kind, f"{self.kernel} with {self.name}{setting}")


_Path = frozenset[_PathStep]


@dataclass(frozen=True)
class PathGap:
    """What a timed call does, and no call whose values were compared."""

    step: str
    case: str
    is_the_originals: bool  # the rewrite is not to blame

    def __str__(self) -> str:
        return (
            f"the values of {self.step}, since {self.case} runs it, but no call does that is small enough to compare "
            f"(up to about {_MOST_ELEMENTS:,} elements)"
        )


@dataclass(frozen=True)
class TimedPaths:
    """Those of one candidate."""

    source: str
    domain: Domain
    workload: Workload
    models: Sequence[SizeModel]
    run_original: DryRun
    run_candidate: DryRun

    def checks(self, outcomes: Sequence[CheckOutcome], tier: Tier, seed: int) -> Iterator[Check]:
        """One call must take the whole path, since a fault may need two conditions. Failing that, it asks for less."""
        compared = [self._path(each.seen) for each in _by_value(outcomes)]
        searches = _MOST_SEARCHES if tier == "full" else 0
        cases = list(self._timed(outcomes))
        caps_by_case = self._caps(cases) if tier == "full" else [frozenset()] * len(cases)
        for (case, timed), caps in zip(cases, caps_by_case, strict=True):
            whole = _without(self._path(timed.seen), "grid") | caps
            plain = _without(whole, "literal", "grid")
            code = _without(plain, "above one")
            exacting = [whole, plain | caps, plain]
            for wanted in dict.fromkeys([*exacting[: max(0, searches)], code | plain.difference(*compared), code]):
                if any(wanted <= each for each in compared):
                    break
                searches -= wanted in exacting
                if found := self._calls_along(wanted, case):
                    compared.append(wanted)
                    variation = f"the path that {case.label} takes"
                    for each in found:
                        yield Check(Probe(Inputs(each, seed)), "size_dependent", variation, optional=True)
                    break

    def gaps(self, outcomes: Sequence[CheckOutcome]) -> list[PathGap]:
        """At most one for each case, and a kernel rather than the lines that launch it."""
        compared = [self._path(each.seen) for each in _by_value(outcomes)]
        found: dict[str, PathGap] = {}
        for case, timed in self._timed(outcomes) if compared else ():
            missing = _without(self._path(timed.seen), "literal", "grid").difference(*compared)
            ranked = ((self._is_unchanged(step, timed), step.kind != "kernel", str(step)) for step in missing)
            if worst := min(ranked, default=None):
                found.setdefault(worst[-1], PathGap(worst[-1], case.label, is_the_originals=worst[0]))
        return list(found.values())

    def _timed(self, outcomes: Sequence[CheckOutcome]) -> Iterator[tuple[Case, CheckOutcome]]:
        for case in (item.case for item in self.workload.cases):
            probe = Probe(Inputs(case), dry=True)
            yield from ((case, each) for each in outcomes if each.expectation.check.probe == probe)

    @functools.cached_property
    def _literals(self) -> set[object]:
        return {node.value for node in ast.walk(parse(self.source)) if isinstance(node, ast.Constant)}

    def _path(self, seen: Observation) -> _Path:
        steps = [_PathStep("line", value=line) for line in seen.conduct.host_lines]
        steps += [_PathStep("kernel", site[-1].function) for site in seen.conduct.sites]
        sizes = seen.call.sizes().values() if seen.call else ()
        for each in seen.conduct.launch_values:
            if type(each.value) is not int:
                steps.append(_PathStep("flag", each.kernel, each.name, each.value))
            elif each.value > 1:
                steps.append(_PathStep("above one", each.kernel, each.name))
                steps += [_PathStep("grid", each.kernel, each.name, each.value)] * (each.kind == "grid")
            is_chosen = each.kind == "constexpr" or (each.kind == "scalar" and each.value not in sizes)
            if type(each.value) is int and is_chosen and each.value in self._literals:
                steps.append(_PathStep("literal", each.kernel, each.name, each.value))
        return frozenset(steps)

    def _is_unchanged(self, step: _PathStep, timed: CheckOutcome) -> bool:
        """Whether the original has that line or grid axis too, or takes that step in the same kernel."""
        sources = self.source, self.workload.source
        if step.kind == "line":
            ours, theirs = ([line.strip() for line in each.split("\n")] for each in sources)
            return {*ours[int(step.value) - 1 : int(step.value)]} <= {*theirs}
        if step not in self._path(timed.expectation.seen):
            return False
        if step.name.startswith(GRID_AXIS):
            return True  # recorded sizes that were all equal grow together, so one block may be all that fits
        codes = {ast.dump(parse(Outline(each).needed_for([step.kernel]))) for each in sources}
        numbers = {
            frozenset(each for each in seen.conduct.launch_values if each.kernel == step.kernel)
            for seen in (timed.seen, timed.expectation.seen)
        }
        # Where only a flag is missing, new numbers have been compared without it.
        return len(codes) == 1 and (step.kind != "kernel" or len(numbers) == 1)

    def _caps(self, timed: Sequence[tuple[Case, CheckOutcome]]) -> list[_Path]:
        """For each case, the grid axes that stay as they are when all sizes double."""
        doubled = [dataclasses.replace(case, sizes={k: 2 * n for k, n in case.sizes.items()}) for case, _ in timed]
        larger = self.run_candidate([Probe(Inputs(case), dry=True) for case in doubled])
        pairs = zip(timed, larger, strict=True)
        shared = (self._path(outcome.seen) & self._path(seen) for (_, outcome), seen in pairs)
        return [path - _without(path, "grid") for path in shared]

    def _calls_along(self, wanted: _Path, timed: Case) -> list[Case]:
        """In each, one size is as long as it may be, and the others are as short as the path allows."""
        model = next(each for each in self.models if timed in each.origins)
        whole = model.members[model.origins.index(timed)]

        def observed(run: DryRun, options: Sequence[Sizes]) -> Iterator[tuple[Sizes, Observation]]:
            probes = [Probe(Inputs(model.resized(timed, sizes)), dry=True) for sizes in options]
            return zip(options, run(probes), strict=True)

        def along(options: Sequence[Sizes]) -> list[Sizes]:
            kept = [
                sizes
                for sizes, seen in observed(self.run_candidate, options)
                if seen.call and self.domain.admits(seen.call) and wanted <= self._path(seen)
            ]
            return [sizes for sizes, seen in observed(self.run_original, kept) if not seen.fault]

        least = _least_sizes(model, whole, along)
        if not model.fits(least, _MOST_ELEMENTS):
            return []
        # Twice the least is past a cap on the grid, where the least only meets it.
        effort = round(model.effort(least))
        budget = min(max(MEDIUM, 4 * effort), max(LARGEST, 2 * effort), _MOST_ELEMENTS)
        names = model.wide()[: 1 if effort > LARGEST else None]
        choices = [list(_long_in(model, name, least, whole, budget)) for name in names]
        kept = along([sizes for options in choices for sizes in options])
        best = [next((sizes for sizes in options if sizes in kept), least) for options in choices]
        return [model.resized(timed, sizes) for sizes in best or [least]]


def _least_sizes(model: SizeModel, whole: Sizes, along: Callable[[Sequence[Sizes]], list[Sizes]]) -> Sizes:
    sizes, minimal = dict(whole), model.minimal()
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        values = [value for value in _shorter(model, name, sizes[name]) if value >= minimal[name]]
        sizes = [sizes, *along([sizes | {name: value} for value in values])][-1]
    return sizes


def _shorter(model: SizeModel, name: str, value: int) -> list[int]:
    """Falling. Halving keeps a size's odd factors, and powers of two keep it a multiple of its tile."""
    values = {each for shift in range(value.bit_length()) for each in (value >> shift, 1 << shift)}
    step = 1 if model.is_free(name) else model.floors[name]
    return sorted((each for each in values if each < value and each % step == 0), reverse=True)


def _long_in(model: SizeModel, name: str, least: Sizes, whole: Sizes, budget: int) -> Iterator[Sizes]:
    """Best first: a ragged length also tries the masks."""
    values = [whole[name], *_shorter(model, name, whole[name])]
    fitting = [value for value in values if value >= least[name] and model.fits(least | {name: value}, budget)]
    for value in fitting[:2]:
        yield from (
            least | {name: each} for each in ((value + 1, value - 1, value) if model.is_free(name) else (value,))
        )


def _by_value(outcomes: Sequence[CheckOutcome]) -> list[CheckOutcome]:
    return [each for each in outcomes if not each.expectation.check.probe.dry]


def _without(path: _Path, *kinds: str) -> _Path:
    return frozenset(step for step in path if step.kind not in kinds)
