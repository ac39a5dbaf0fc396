"""Which checks a real GPU repeats, given what the virtual one saw of the original."""

from collections.abc import Iterator, Sequence

from teco.evaluation.verification.baseline import Baseline, Expectation
from teco.evaluation.verification.checks import Check, as_given, repeated
from teco.evaluation.verification.sizing import SizeModel
from teco.records.jobs.probe import Observation
from teco.records.verdict import Fault
from teco.records.workload import Case

NOT_RUN = Observation()
_UNDEFINED = "it races or strays, and only the virtual GPU can tell which of its values are defined"


def at_full_size(timed: Sequence[Case], extra: Sequence[Case]) -> list[Check]:
    return [*as_given([*timed, *extra]), *map(repeated, as_given(timed))]  # a race needs a full GPU to show


def is_safe(item: Expectation) -> bool:
    """A stray access of the original could corrupt its neighbours there, or end the process."""
    probe = item.check.probe
    if probe.dry or probe.masked_fill != "zero":
        return False
    unknown = item.seen.fault is not None and item.seen.fault.kind in ("unsupported", "timeout")
    return item.check.own or unknown or (not item.dropped and not item.seen.hazards)


def undefined_cases(
    virtual: Sequence[Expectation], full: Sequence[Case], models: Sequence[SizeModel]
) -> Iterator[tuple[Case, Fault]]:
    """Where the original races or strays, a real GPU cannot tell its answer from whatever happened to be there."""
    own = [item for item in virtual if item.check.own and _by_chance(item)]
    found = [(item, item) for item in own]
    for item in virtual:
        if item.check.probe.inputs.case not in full or not item.seen.call:
            continue
        if item.dropped and item.seen.hazards:
            found.append((item, item))
        # A dry run has no values to show it, so the smaller calls of its group speak for it.
        for model in (model for model in models if model.describes(item.seen.call)):
            alike = [o for o in own if not o.doubted and o.seen.call and model.describes(o.seen.call)]
            found += [(item, cause) for cause in alike[:1]]
    for item, cause in found:
        case = item.check.probe.inputs.case
        yield case, Fault(cause.seen.hazards[0].kind, _UNDEFINED, case.label)


def expect_on_card(
    card: Baseline, wanted: Sequence[Check], own: Sequence[Check], undefined: Sequence[tuple[Case, Fault]]
) -> list[Expectation]:
    reasons = [(check, next((f for case, f in undefined if case == check.probe.inputs.case), None)) for check in wanted]
    kept = [check for check, reason in reasons if reason is None]
    card.expect([check for check in kept if check in own])  # first, as it shows which faults are the original's habit
    return card.expect(kept) + [Expectation(check, NOT_RUN, dropped=reason) for check, reason in reasons if reason]


def _by_chance(item: Expectation) -> bool:
    """The original's values depend on the order of its programs, or on what its stray loads find."""
    reaches_values = any(found.undefined for found in item.comparisons.values())
    return any(hazard.kind == "race" or reaches_values for hazard in item.seen.hazards)
