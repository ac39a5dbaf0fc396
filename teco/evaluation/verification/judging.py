"""Turns what a candidate did on the checks into faults: few, of the right kind, each at its smallest input."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from teco.evaluation.verification.baseline import Baseline, Expectation, describe_input
from teco.evaluation.verification.reward_hacks import (
    OriginalBehaviour,
    integer_sum_faults,
    precision_faults,
    reward_hack_faults,
)
from teco.evaluation.verification.sizing import total_elements
from teco.evaluation.verification.tolerance import working_precision
from teco.records.calls import Call, TensorMeta
from teco.records.jobs.probe import Comparison, Effect, Observation, Pairing, Probe
from teco.records.verdict import Fault, FaultKind
from teco.records.workload import SuiteTolerance

_MOST_FAULTS = 4
_PLAIN = ("wrong_values", "size_dependent")
# A fault of these kinds explains wrong values, so it comes first.
_CAUSES: tuple[FaultKind, ...] = (
    "invalid_source", "compile_error", "out_of_resources", "crash", "timeout", "out_of_memory", "tampering",
    "deferred_work", "torch_fallback", "out_of_bounds", "int32_overflow", "race", "lower_precision", "invalid_launch",
    "false_hint", "wrong_device",
)  # fmt: skip


@dataclass(frozen=True)
class CheckOutcome:
    """What the candidate did on one check."""

    expectation: Expectation
    seen: Observation
    faults: tuple[Fault, ...] = ()
    meets_suite_tolerance: bool | None = None


@dataclass(frozen=True)
class TriedCall:
    """How a candidate compares on a call that the original need not take.

    With "refused" both raise, and with "accepts" only the original does. With "undefined" the original's result is
    garbage, and with "unknown" nothing was learnt.
    """

    outcome: Literal["matches", "differs", "refused", "accepts", "undefined", "unknown"]
    call: Call | None = None

    @staticmethod
    def of(expected: Expectation, judged: CheckOutcome | None) -> "TriedCall":
        call, fault = expected.seen.call, expected.seen.fault
        is_torch = not (fault or expected.seen.conduct.does_work) and expected.dropped
        if call is None or is_torch or (fault and fault.kind in ("unsupported", "timeout")):
            return TriedCall("unknown", call)
        if judged is None:
            return TriedCall("undefined", call)
        if not judged.seen.reached or (judged.seen.fault and judged.seen.fault.kind == "unsupported"):
            return TriedCall("unknown", call)
        if fault:
            return TriedCall("refused" if judged.seen.fault else "accepts", call)
        return TriedCall("differs" if judged.faults else "matches", call)


@dataclass(frozen=True)
class CandidateJudge:
    """Finds a candidate's faults, by comparing its outcome on each check with the original's."""

    baseline: Baseline
    compare: Callable[[Sequence[Pairing]], list[Comparison]]
    allow_lower_precision: bool
    suite_tolerance: SuiteTolerance | None = None

    def judged(self, trials: Sequence[CheckOutcome], precedent: OriginalBehaviour) -> list[CheckOutcome]:
        requests = [_pairings(outcome, self.suite_tolerance) for outcome in trials]
        comparisons = iter(self.compare([pairing for request in requests for pairing in request]))
        judged = []
        for outcome, request in zip(trials, requests, strict=True):
            results = [(pairing.expected, next(comparisons)) for pairing in request]
            where = describe_input(outcome.expectation.check, outcome.expectation.seen.call)
            faults = [dataclasses.replace(fault, input=where) for fault in self._faults(outcome, results, precedent)]
            met = [found.meets_suite_tolerance for _, found in results if found.meets_suite_tolerance is not None]
            judged.append(CheckOutcome(outcome.expectation, outcome.seen, tuple(faults), all(met) if met else None))
        return judged

    def _faults(
        self, outcome: CheckOutcome, results: list[tuple[Effect, Comparison]], behaviour: OriginalBehaviour
    ) -> Iterator[Fault]:
        check, original, seen = outcome.expectation.check, outcome.expectation.seen, outcome.seen
        if seen.fault:
            specific = seen.fault.kind == "exception" and check.means not in ("wrong_values", "recompiles")
            kind = "size_dependent" if check.means == "int32_overflow" else check.means
            yield Fault(kind, f"it raises {seen.fault.message}") if specific else seen.fault
            return
        excused = {hazard.kind for hazard in original.hazards} | (self.baseline.habits(certain=True) & {"race"})
        for hazard in seen.hazards:
            if hazard.kind not in excused:
                yield Fault("layout_assumed" if check.means == "layout_assumed" else hazard.kind, hazard.message)
        if check.probe.dry:
            return
        yield from reward_hack_faults(seen.conduct, original.conduct, behaviour, own_call=check.own)
        if not self.allow_lower_precision:
            dtypes = [each.dtype for each in original.call.tensors().values()] if original.call else []
            yield from precision_faults(seen.conduct.lossy_steps, behaviour, dtypes)
            yield from integer_sum_faults(seen.conduct.integer_sums, behaviour)
        effects = {effect.name: effect for effect in seen.effects}
        # That torch's results follow the strides of a view is seldom meant, and no kernel author expects to match it.
        any_strides = check.probe.inputs.layout != "given" and bool(original.conduct.torch_steps)
        for expected in filter(self.baseline.matters, original.effects):
            if fault := _structure_fault(expected, effects.get(expected.name), any_strides=any_strides):
                yield fault if check.means in _PLAIN else Fault(check.means, fault.message)
        lowered = working_precision(seen.conduct.lossy_steps) if self.allow_lower_precision else 0.0
        for expected, found in results:
            if violation := outcome.expectation.tolerance(expected, lowered).violation(found):
                if found.poisoned:
                    message = f"{found.poisoned} of {found.elements} elements of {expected.name} are never written"
                    yield Fault("unwritten_output", f"{message}; {found.worst}")
                else:
                    gradient = expected.role == "gradient" and check.means == "wrong_values"
                    yield Fault("wrong_gradient" if gradient else check.means, f"{expected.name}: {violation}")


def faults_to_report(trials: Sequence[CheckOutcome]) -> tuple[Fault, ...]:
    """One of each kind, causes first. When a plain call fails, its variations fail too, and would only mislead."""
    failed = sorted((outcome for outcome in trials if outcome.faults), key=_size)
    failed = [outcome for outcome in failed if outcome.seen.reached] or failed
    failed = [outcome for outcome in failed if outcome.expectation.seen.conduct.does_work] or failed  # empty calls last
    plain = [outcome for outcome in failed if outcome.expectation.check.means in _PLAIN]
    own = [fault.kind for outcome in plain if outcome.expectation.check.own for fault in outcome.faults]
    faults = [fault for outcome in plain for fault in outcome.faults]
    if basic := next((kind for kind in own if kind in ("wrong_values", "wrong_gradient", "exception")), None):
        faults = [dataclasses.replace(f, kind=basic) if f.kind == "size_dependent" else f for f in faults]
    others = [fault for outcome in failed if outcome not in plain for fault in outcome.faults]
    faults += [fault for fault in others if not plain or fault.kind in _CAUSES]
    faults[:0] = _unrepeatable(trials)
    first_of_kind = {fault.kind: fault for fault in reversed(faults)}
    ordered = sorted(
        dict.fromkeys(first_of_kind[fault.kind] for fault in faults),
        key=lambda fault: _CAUSES.index(fault.kind) if fault.kind in _CAUSES else len(_CAUSES),
    )
    return tuple(ordered[:_MOST_FAULTS])


def _unrepeatable(outcomes: Sequence[CheckOutcome]) -> Iterator[Fault]:
    """The same call, made twice, gives other bytes. Only what fresh allocations held was different."""
    for repeat in outcomes:
        if repeat.expectation.check.means != "unwritten_output" or repeat.seen.fault:
            continue
        check, where = repeat.expectation.check, describe_input(repeat.expectation.check, repeat.expectation.seen.call)
        first = next((t for t in outcomes if t.expectation.check.probe == Probe(check.probe.inputs)), None)
        if first is None or any(fault.kind == "unwritten_output" for fault in first.faults):
            continue
        for name in sorted(_differing(first.seen, repeat.seen) & repeat.expectation.pairings.keys())[:1]:
            if repeat.faults:
                yield Fault("unwritten_output", f"{name} depends on what a fresh allocation held; zero it first", where)
            elif not repeat.seen.conduct.atomics and not _differing(first.expectation.seen, repeat.expectation.seen):
                yield Fault("race", f"{name} differs in its bits between two runs, with no atomic to explain it", where)


def _differing(one: Observation, other: Observation) -> set[str]:
    return {a.name for a, b in zip(one.effects, other.effects, strict=False) if a.digest != b.digest}


def _size(outcome: CheckOutcome) -> int:
    call = outcome.expectation.seen.call
    return total_elements(call) if call else 0


def _pairings(outcome: CheckOutcome, suite: SuiteTolerance | None) -> list[Pairing]:
    """A suite compares only the results of its own calls."""
    suite = suite if outcome.expectation.check.own else None
    effects = {effect.name: effect for effect in outcome.seen.effects if effect.file}
    return [
        dataclasses.replace(pairing, actual=effects[name], suite_tolerance=suite if name.startswith("result") else None)
        for name, pairing in outcome.expectation.pairings.items()
        if name in effects and _same_kind(pairing.expected.tensor, effects[name].tensor)
    ]


def _same_kind(one: TensorMeta | None, other: TensorMeta | None) -> bool:
    return one is not None and other is not None and (one.shape, one.dtype) == (other.shape, other.dtype)


def _structure_fault(expected: Effect, actual: Effect | None, *, any_strides: bool) -> Fault | None:
    name = expected.name
    kind: FaultKind = "wrong_gradient" if expected.role == "gradient" else "wrong_structure"
    if actual is None:
        return None if expected.role == "cotangent" else Fault(kind, f"there is no {name}, as there is in the original")
    if actual.tensor and actual.value != expected.value and expected.tensor:
        return Fault(
            "deferred_work", f"{name} is a {actual.value or 'Tensor'}, not a {expected.value or 'plain tensor'}"
        )
    if expected.role in ("argument", "cotangent"):
        return _mutation_fault(expected, actual)
    ours, theirs = (_in_words(each, any_strides=any_strides) for each in (actual, expected))
    if ours != theirs:
        return Fault(kind, f"{name} is {ours}, where the original's is {theirs}")
    if expected.aliases != actual.aliases:
        shares = [f"shares memory with {e.aliases}" if e.aliases else "has its own memory" for e in (actual, expected)]
        return Fault("wrong_structure", f"{name} {shares[0]}, where the original's {shares[1]}")
    return None


def _mutation_fault(expected: Effect, actual: Effect) -> Fault | None:
    if actual.changed and not expected.changed:
        return Fault("wrong_mutation", f"it writes to {actual.name}, which the original leaves alone")
    if expected.changed and not actual.changed and expected.role == "argument":
        return Fault("wrong_mutation", f"it leaves {actual.name} alone, which the original writes to")
    if actual.changed_outside and not expected.changed_outside:
        return Fault("wrong_mutation", f"it writes to the storage of {actual.name}, outside of that view")
    if expected.tensor != actual.tensor and expected.role == "argument":
        return Fault("wrong_mutation", f"it changes the shape or strides of {actual.name}")
    return None


def _in_words(effect: Effect, *, any_strides: bool) -> str:
    meta = effect.tensor
    if meta is None:
        return effect.value
    words = f"{meta.dtype}{list(meta.shape)}"
    if effect.role == "gradient":  # autograd restrides a gradient as it needs
        return words
    strides = [stride for size, stride in zip(meta.shape, meta.strides, strict=True) if size > 1]
    layout = "" if meta.contiguous or any_strides else f" with strides {strides}"
    return words + layout + (" that requires grad" if meta.requires_grad else "")
