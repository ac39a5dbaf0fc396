"""Calls that lie between the timed cases, for placing and checking a dispatcher's boundaries."""

import bisect
import math

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.verification.sizing import SizeModel, sizes_like
from teco.records.calls import Call
from teco.records.jobs.probe import Inputs, Probe
from teco.records.workload import Case

_ROUND_TO = 16  # so that Triton specialises as it does for the timed cases


def call_between(evaluator: Evaluator, low: int, high: int, fraction: float) -> tuple[Case, Call] | None:
    """None where the two cases differ in more than their sizes."""
    model = _model_of(evaluator, low)
    if model is not _model_of(evaluator, high):
        return None
    start, end = (sizes_like(model.base.case, evaluator.workload.cases[index]) for index in (low, high))
    sizes = {}
    for name in start:
        value = start[name] ** (1 - fraction) * end[name] ** fraction
        step = max(model.floors[name], _ROUND_TO) if value > 2 * _ROUND_TO or not model.is_free(name) else 1
        sizes[name] = start[name] if start[name] == end[name] else max(1, round(value / step)) * step
    case = model.case(sizes)
    call = evaluator.harness.observe(None, [Probe(Inputs(case), dry=True, launch=False)])[0].call
    return (case, call) if call else None


def cases_around(evaluator: Evaluator, near: int, factors: tuple[str, ...], threshold: int) -> list[Case]:
    """The smallest calls like case `near` whose product of `factors` is just within the threshold, and just over."""
    model = _model_of(evaluator, near)
    known = model.base.call.sizes()
    keys = [key for factor in factors for key in known if key in (factor, *_dimensions(factor, known))]
    name = next((name for name in [*model.wide(), *model.floors] if set(keys) & set(model.followers[name])), None)
    if name is None:
        return []
    step, sizes = 1 if model.is_free(name) else model.floors[name], model.minimal()

    def product(steps: int) -> int:
        return round(math.prod(model.predict(key, sizes | {name: steps * step}) for key in keys))

    within = bisect.bisect_right(range(1, 2**40), threshold, key=product)
    return [model.case(sizes | {name: steps * step}) for steps in (within, within + 1) if steps]


def _dimensions(factor: str, known: dict[str, int]) -> list[str]:
    path = factor.removesuffix(".numel()")
    return [key for key in known if key.startswith(f"{path}.shape[")] if path != factor else []


def _model_of(evaluator: Evaluator, index: int) -> SizeModel:
    call = evaluator.workload.cases[index].call
    return next(model for model in evaluator.verifier.size_models if model.describes(call))
