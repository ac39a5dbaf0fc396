"""Which checks a real GPU repeats, given what the virtual one saw of the original."""

from collections.abc import Iterator, Sequence

from teco.evaluation.verification.baseline import Baseline, Expectation
from teco.evaluation.verification.checks import Check, as_given, repeated
from teco.evaluation.verification.sizing import SizeModel
from teco.records.jobs.probe import Observation
from teco.records.verdict import Fault
from teco.records.workload import Case

NOT_RUN = Observation()
_UNDEFINED = "it has a data race or an out-of-bounds access, and only the virtual GPU can tell which values are defined"


def at_full_size(timed: Sequence[Case], extra: Sequence[Case]) -> list[Check]:
    return [*as_given([*timed, *extra]), *map(repeated, as_given(timed))]  # a race needs a full GPU to show


def is_safe(item: Expectation) -> bool:
    """Whether it may run on a real GPU, where an out-of-bounds access could corrupt tensors or end the process."""
    probe = item.check.probe
    if probe.dry or probe.masked_fill != "zero":
        return False
    unknown = item.seen.fault is not None and item.seen.fault.kind in ("unsupported", "timeout")
    return item.check.own or unknown or (not item.dropped and not item.seen.hazards)


def undefined_cases(
    virtual: Sequence[Expectation], full: Sequence[Case], models: Sequence[SizeModel]
) -> Iterator[tuple[Case, Fault]]:
    """The cases to skip, as a data race or an out-of-bounds access leaves the original's result to chance."""
    own = [item for item in virtual if item.check.own and _depends_on_chance(item)]
    found = [(item, item) for item in own]
    for item in virtual:
        if item.check.probe.inputs.case not in full or not item.seen.call:
            continue
        if item.dropped and item.seen.hazards:
            found.append((item, item))
        # A dry run has no values to show it, so the smaller calls of its group decide for it.
        for model in (model for model in models if model.describes(item.seen.call)):
            alike = [o for o in own if not o.doubted and o.seen.call and model.describes(o.seen.call)]
            found += [(item, cause) for cause in alike[:1]]
    for item, cause in found:
        case = item.check.probe.inputs.case
        yield case, Fault(cause.seen.hazards[0].kind, _UNDEFINED, case.label)


def expect_on_real_gpu(
    card: Baseline, wanted: Sequence[Check], own: Sequence[Check], undefined: Sequence[tuple[Case, Fault]]
) -> list[Expectation]:
    reasons = [(check, next((f for case, f in undefined if case == check.probe.inputs.case), None)) for check in wanted]
    kept = [check for check, reason in reasons if reason is None]
    card.expect([check for check in kept if check in own])  # first, to learn which faults the original always has
    return card.expect(kept) + [Expectation(check, NOT_RUN, dropped=reason) for check, reason in reasons if reason]


def _depends_on_chance(item: Expectation) -> bool:
    """The original's values depend on the order of its programs, or on what its out-of-bounds loads find."""
    reaches_values = any(found.undefined for found in item.comparisons.values())
    return any(hazard.kind == "race" or reaches_values for hazard in item.seen.hazards)
