"""Builds the dispatch plan: which finalist runs on which calls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from teco.dispatch.boundaries import BoundaryProber
from teco.dispatch.condition_code import ConditionWriter
from teco.dispatch.conditions import CallProperties, NoTransform, Within
from teco.dispatch.decision_tree import Cut, Floats, fit_tree
from teco.dispatch.features import Features, features_of
from teco.dispatch.guards import guard_finalist, is_opaque
from teco.dispatch.plan import ORIGINAL, DispatchPlan, Finalist, Leaf, Probe, Split, Variant, leaves
from teco.records.text import one_line
from teco.records.timing import Duration, common_timing, geometric_mean
from teco.records.workload import Workload

_FAR_SLOWER = 1000  # so that a branch for even one case of many is worth its code
_Guarded = Sequence[tuple[Finalist, Variant]]  # each finalist with its guard


def plan_dispatch(
    workload: Workload,
    baseline: Sequence[Duration],
    finalists: Sequence[Finalist],
    *,
    margin: float,
    max_variants: int = 4,
    probe: Probe | None = None,
    tie: float = 1.0,
    replaces_original: bool = False,
) -> DispatchPlan:
    """The smallest tree that the times justify. Differences under the ratio `margin` count as noise.

    No case goes to a variant that is slower on it than the original by more than the ratio `tie`, unless the plan
    `replaces_original` wherever it can.
    """
    _validate(workload, baseline, finalists, margin)
    if not finalists or not workload.cases:
        return DispatchPlan()
    calls = [case.call for case in workload.cases]
    cases = [CallProperties(call) for call in calls]
    weights = np.array([case.weight for case in workload.cases], dtype=np.float64)
    guarded = [(finalist, guard_finalist(workload.target, finalist, calls)) for finalist in finalists]
    to_beat = list(baseline)
    for row in range(len(cases)) if replaces_original else ():
        slowest = max((time.ms for each in finalists if (time := each.times[row])), default=baseline[row].ms)
        to_beat[row] = replace(baseline[row], ms=slowest * _FAR_SLOWER)
    notes = tuple(_guard_notes(workload, to_beat, guarded, margin))

    costs = _costs(cases, to_beat, guarded, margin, tie)
    features = features_of(cases, [finalist.domain for finalist in finalists])
    fitted = fit_tree(costs, features.values, weights, margin=margin, max_options=max_variants, fallback=0)
    names = [ORIGINAL, *(finalist.name for finalist in finalists)]
    tree = _plan_tree(fitted, list(range(len(cases))), features, names)

    samples = []
    if probe:
        prober = BoundaryProber(probe, cases, {f.name: f.domain for f in finalists}, margin)
        tree, samples = prober.place(tree), prober.samples
    by_name = {finalist.name: finalist for finalist in finalists}
    winners = []
    for name in dict.fromkeys(leaf.name for leaf, _ in leaves(tree) if leaf.name != ORIGINAL):
        probes = [(sample.call, sample.times[name] is not None) for sample in samples if name in sample.times]
        winners.append(guard_finalist(workload.target, by_name[name], calls, probes))
    if workload.in_torch:
        winners = [_without_transforms(variant) for variant in winners]

    def score(node: Leaf | Split, rows: list[int]) -> Leaf | Split:
        if isinstance(node, Split):
            yes = [row for row in rows if node.question.holds(cases[row])]
            no = [row for row in rows if row not in yes]
            return replace(node, yes=score(node.yes, yes), no=score(node.no, no))
        if node.name == ORIGINAL:
            return Leaf(cases=tuple(rows))
        guard = next(variant for variant in winners if variant.name == node.name)
        times = by_name[node.name].times
        gains = {row: baseline[row] / time for row in rows if (time := times[row]) and guard.admits(cases[row])}
        shares = [workload.cases[row].weight for row in gains]
        return Leaf(node.name, tuple(gains), geometric_mean(list(gains.values()), shares))

    tree = score(tree, list(range(len(cases))))
    return DispatchPlan(tree, tuple(winners), notes=notes)


def _without_transforms(variant: Variant) -> Variant:
    forms = (replace(form, conditions=(NoTransform(), *form.conditions)) for form in variant.forms)
    return replace(variant, forms=tuple(forms))


def _validate(workload: Workload, baseline: Sequence[Duration], finalists: Sequence[Finalist], margin: float) -> None:
    names = [ORIGINAL, *(finalist.name for finalist in finalists)]
    if len(set(names)) < len(names):
        raise ValueError(f"finalists need distinct names other than {ORIGINAL!r}, got {names[1:]}")
    if any(len(times) != len(workload.cases) for times in (baseline, *(f.times for f in finalists))):
        raise ValueError(f"expected a time for each of the {len(workload.cases)} timed cases")
    if not margin >= 1:
        raise ValueError(f"the margin is a ratio of at least 1, got {margin}")
    if workload.cases:
        common_timing([*baseline, *(time for finalist in finalists for time in finalist.times if time)])


def _costs(
    cases: Sequence[CallProperties], baseline: Sequence[Duration], guarded: _Guarded, margin: float, tie: float
) -> Floats:
    """Cases x (original, finalists): the time, relative to the original's, if the tree sent it there."""
    costs = np.ones((len(cases), 1 + len(guarded)))
    for column, (finalist, variant) in enumerate(guarded, start=1):
        for row, time in enumerate(finalist.times):
            if not variant.admits(cases[row]):
                continue
            if time is None or time.ms > baseline[row].ms * tie or not time.ms > 0:
                costs[row, column] = math.inf
            elif baseline[row] / time > margin:
                costs[row, column] = time / baseline[row]
    return costs


def _plan_tree(node: Cut | int, rows: list[int], features: Features, names: Sequence[str]) -> Leaf | Split:
    if not isinstance(node, Cut):
        return Leaf(names[node])
    meaning, column = features.meanings[node.feature], features.values[:, node.feature]
    yes = [row for row in rows if column[row] <= node.low]
    no = [row for row in rows if column[row] > node.low]
    question = Within(meaning, max=node.threshold) if isinstance(meaning, tuple) else meaning
    # Of the cases next to the cut, the most alike make the best ends for a probe.
    scaled = np.log1p(np.abs(features.values))
    low, high = min(
        ((a, b) for a in yes if column[a] == node.low for b in no if column[b] == node.high),
        key=lambda pair: np.abs(scaled[pair[0]] - scaled[pair[1]]).sum(),
    )
    below, above = _plan_tree(node.below, yes, features, names), _plan_tree(node.above, no, features, names)
    return Split(question, below, above, low, high)


def _guard_notes(workload: Workload, baseline: Sequence[Duration], guarded: _Guarded, margin: float) -> Iterator[str]:
    """Says why, wherever a finalist is faster on a case that its guard rejects."""
    for finalist, variant in guarded:
        for case, original, time in zip(workload.cases, baseline, finalist.times, strict=True):
            facts = CallProperties(case.call)
            faster = time is not None and original.ms > time.ms * margin
            if not faster or not finalist.domain.admits(case.call) or variant.admits(facts):
                continue
            failed = (
                f"it was verified only where {ConditionWriter()(condition)}"
                for form in variant.forms
                if all(condition.holds(facts) for condition in form.structure)
                for condition in form.conditions
                if not condition.holds(facts)
            )
            opaque = (
                f"no guard can recognise the value of {path}"
                for path, kind in facts.kinds.items()
                if kind == "object" and is_opaque(str(facts.values[path]))
            )
            reason = next(
                chain(failed, opaque), "no verified call has such arguments in a form that a guard can recognise"
            )
            yield one_line(f"{finalist.name} is faster on {case.case.label}, but {reason}", 300)
