"""Finds small calls that take a candidate down the same path as a timed call, where no planned check does.

A fast path behind `if rows > 128 and cols % 128 == 0` is what gets timed, but a shrunk call seldom reaches it.
"""

import ast
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from teco.evaluation.verification.checks import LARGEST, MEDIUM, Check
from teco.evaluation.verification.judging import CheckOutcome
from teco.evaluation.verification.sizing import DryRun, SizeModel, Sizes
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs, Observation, Probe
from teco.records.kernel import KernelConstant, Location
from teco.records.verdict import Tier
from teco.records.workload import Case, TimedCase
from teco.source.parsing import parse

# Lines of the Python around the kernels, the kernels that it launches, and their compile-time arguments.
_Path = frozenset[int | Location | KernelConstant]
_MOST_SEARCHES = 4  # for constants. One that follows a size is compiled anew for every call that is tried


@dataclass(frozen=True)
class UncomparedKernel:
    """One that a timed call launches, and no call whose values were compared."""

    kernel: Location
    case: str
    is_the_originals: bool  # the original has the same gap, so the rewrite is not to blame

    def __str__(self) -> str:
        return (
            f"the values of {self.kernel.function}, which runs on {self.case} but on no call of up to {LARGEST:,} "
            "elements. Calls that small must be able to reach each kernel"
        )


@dataclass(frozen=True)
class TimedPaths:
    """Those of one candidate."""

    source: str
    domain: Domain
    cases: Sequence[TimedCase]
    models: Sequence[SizeModel]
    run_original: DryRun
    run_candidate: DryRun

    def checks(self, outcomes: Sequence[CheckOutcome], tier: Tier, seed: int) -> Iterator[Check]:
        """Only the full checks follow constants, since most differ from size to size without any branch."""
        covered = _joined(each.seen for each in _by_value(outcomes))
        searches = _MOST_SEARCHES if tier == "full" else 0
        for case, timed in self._timed(outcomes):
            missing = _joined([timed.seen]) - covered
            code = frozenset(step for step in missing if not isinstance(step, KernelConstant))
            chosen = frozenset(self._chosen_constants(missing, timed.seen) if searches > 0 else ())
            searches -= bool(chosen)
            for wanted in filter(None, dict.fromkeys((code | chosen, code))):
                if found := self._calls_along(wanted, case):
                    covered |= wanted
                    variation = f"the path that {case.label} takes"
                    yield from (
                        Check(Probe(Inputs(each, seed)), "size_dependent", variation, optional=True) for each in found
                    )
                    break

    def uncompared(self, outcomes: Sequence[CheckOutcome]) -> list[UncomparedKernel]:
        compared = _by_value(outcomes)
        ours = _kernels(each.seen for each in compared)
        theirs = _kernels(each.expectation.seen for each in compared)
        found: dict[str, UncomparedKernel] = {}
        for case, timed in self._timed(outcomes) if compared else ():
            shared = _kernels([timed.expectation.seen]).keys() - theirs.keys()
            for name, kernel in _kernels([timed.seen]).items():
                if name not in ours:
                    found.setdefault(name, UncomparedKernel(kernel, case.label, name in shared))
        return list(found.values())

    def _timed(self, outcomes: Sequence[CheckOutcome]) -> Iterator[tuple[Case, CheckOutcome]]:
        for case in (item.case for item in self.cases):
            probe = Probe(Inputs(case), dry=True)
            yield from ((case, each) for each in outcomes if each.expectation.check.probe == probe)

    def _chosen_constants(self, steps: _Path, timed: Observation) -> Iterator[KernelConstant]:
        """Those that the code names, as in `2 if rows >= 4096 else 1`. A size that is compiled in cannot shrink."""
        literals = {node.value for node in ast.walk(parse(self.source)) if isinstance(node, ast.Constant)}
        sizes = set(timed.call.sizes().values()) if timed.call else set()
        for step in steps:
            if isinstance(step, KernelConstant) and (type(step.value) is not int or step.value in literals - sizes):
                yield step

    def _calls_along(self, wanted: _Path, timed: Case) -> list[Case]:
        """In each, one size is as long as it may be, and the others are as short as the path allows."""
        model = next(each for each in self.models if timed in each.origins)
        whole = model.members[model.origins.index(timed)]

        def case_of(sizes: Sizes) -> Case:
            resized = model.case(sizes)  # a recorded call keeps its own options
            is_alike = sizes.keys() == timed.sizes.keys()
            return dataclasses.replace(timed, label=resized.label, sizes=sizes) if is_alike else resized

        def observed(run: DryRun, options: Sequence[Sizes]) -> Iterator[tuple[Sizes, Observation]]:
            return zip(options, run([Probe(Inputs(case_of(sizes)), dry=True) for sizes in options]), strict=True)

        def along(options: Sequence[Sizes]) -> list[Sizes]:
            kept = [
                sizes
                for sizes, seen in observed(self.run_candidate, options)
                if seen.call and self.domain.admits(seen.call) and wanted <= _joined([seen])
            ]
            return [sizes for sizes, seen in observed(self.run_original, kept) if not seen.fault]

        least = _least_sizes(model, whole, along)
        if not model.fits(least, LARGEST):
            return []
        budget = min(LARGEST, max(MEDIUM, 4 * round(model.effort(least))))
        choices = [list(_long_in(model, name, least, whole, budget)) for name in model.wide()]
        kept = along([sizes for options in choices for sizes in options])
        best = [next((sizes for sizes in options if sizes in kept), least) for options in choices]
        return [case_of(sizes) for sizes in best or [least]]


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


def _joined(observations: Iterable[Observation]) -> _Path:
    path: _Path = frozenset()
    for conduct in (each.conduct for each in observations):
        path = path.union(conduct.host_lines, conduct.constants, (site[-1] for site in conduct.sites))
    return path


def _kernels(observations: Iterable[Observation]) -> dict[str, Location]:
    return {site[-1].function: site[-1] for each in observations for site in each.conduct.sites}
