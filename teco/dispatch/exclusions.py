"""Conditions that keep one call away from a variant, because it fails or loses there, and keep others in."""

from collections.abc import Callable, Sequence

from teco.dispatch import conditions as cond
from teco.dispatch.conditions import CallProperties, Condition, Term, equals, main_tensor, option_terms


def one_limit(
    bad: CallProperties,
    timed: Sequence[CallProperties],
    ran: Sequence[CallProperties],
    between: Callable[[int, int], int] | None = None,
) -> tuple[cond.Within | cond.OneOf, ...]:
    """A list of dtypes or a limit on one size that keeps the `timed` calls, and the most of those that `ran`.

    Empty if there is none. A limit is a size that ran, unless `between` places it nearer to the bad one.
    """
    options: list[cond.Within | cond.OneOf] = []
    if main := main_tensor(bad):
        term = Term(main, "dtype")
        dtypes = {str(term.read(facts)) for facts in ran} - {term.read(bad)}
        options += [cond.OneOf((term,), tuple((dtype,) for dtype in sorted(dtypes)))] * bool(dtypes)
    for size, value in bad.sizes.items():
        values = [facts.sizes[size] for facts in ran]
        if size.endswith(".numel()") or min([value, *values]) < 0:
            continue
        if below := [other for other in values if other < value]:
            options.append(cond.Within((size,), max=between(max(below), value) if between else max(below)))
        if above := [other for other in values if other > value]:
            options.append(cond.Within((size,), min=between(value, min(above)) + 1 if between else min(above)))
    options = [option for option in options if all(map(option.holds, timed))]
    options.sort(key=lambda option: isinstance(option, cond.Within) and option.max is None)  # what grew is to blame
    return (max(options, key=lambda option: sum(map(option.holds, ran))),) if options else ()


def excluding(fault: CallProperties, ran: Sequence[CallProperties]) -> list[Condition]:
    """A condition that admits each call that ran, but neither the faulting call nor the sizes in between."""
    options: list[cond.Within | cond.OneOf | cond.NoGradient | cond.Aligned] = []
    # The most alike show what is to blame. A further difference of the others would let the fault in again.
    for facts in sorted(ran, key=lambda facts: len(_differences(fault, facts))):
        if not any(each.holds(facts) for each in options) and (option := _other_than_in_size(fault, facts)):
            options.append(option)
    left = [facts for facts in ran if not _other_than_in_size(fault, facts)]
    while limits := [limit for size in fault.sizes if (limit := _limit_on(size, fault, left))]:
        options.append(best := max(limits, key=lambda limit: limit[0])[1])
        left = [facts for facts in left if not best.holds(facts)]
    return [cond.AnyOf(tuple(dict.fromkeys(options)))] if options else []


def _differences(fault: CallProperties, ran: CallProperties) -> list[Term]:
    terms = [*option_terms(fault), *(Term(path, "layout") for path in fault.tensors)]
    return [term for term in terms if term.read(ran) not in (term.read(fault), None)]


def _other_than_in_size(
    fault: CallProperties, ran: CallProperties
) -> cond.Within | cond.OneOf | cond.NoGradient | cond.Aligned | None:
    if different := _differences(fault, ran):
        return equals(different[0], ran)
    pairs = [(path, meta, ran.tensors[path]) for path, meta in fault.tensors.items()]
    if paths := tuple(path for path, theirs, ours in pairs if theirs.requires_grad > ours.requires_grad):
        return cond.NoGradient(paths)
    paths = tuple(path for path, theirs, ours in pairs if theirs.aligned < ours.aligned)
    return cond.Aligned(paths, declared=True) if paths else None


def _limit_on(
    size: str, fault: CallProperties, ran: Sequence[CallProperties]
) -> tuple[tuple[bool, int, float], cond.Within] | None:
    """A bound on one size that keeps the fault out and some of the calls in, after how likely that size is to blame.

    Faults mostly come from something too large. So a size that grew is the first suspect, above all if it is larger
    than in many calls that ran.
    """
    value = fault.sizes[size]
    others = [facts.sizes[size] for facts in ran if facts.sizes[size] != value and not size.endswith(".numel()")]
    if below := [other for other in others if other < value]:
        return (True, len(below), (abs(value) + 1) / (abs(max(below)) + 1)), cond.Within((size,), max=max(below))
    if others:
        return (False, len(others), (abs(min(others)) + 1) / (abs(value) + 1)), cond.Within((size,), min=min(others))
    return None
