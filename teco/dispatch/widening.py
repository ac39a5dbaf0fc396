"""Takes out of a plan's guards whatever trials have shown that its variants do not need."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from teco.dispatch import conditions as cond
from teco.dispatch.conditions import CallProperties, Condition, Structure, argument_of, parent_of, paths_in, sizes_in
from teco.dispatch.decision_tree import round_between
from teco.dispatch.exclusions import excluding, one_limit
from teco.dispatch.plan import CallStructure, DispatchPlan, Variant, Widening, leaf_for, leaves, splits
from teco.records.calls import Call


def without_losses(plan: DispatchPlan, timed: Sequence[Call]) -> DispatchPlan:
    """Keeps each variant from the calls on which its trials expect it to lose."""

    def gains(variant: Variant, widening: Widening, form: CallStructure) -> tuple[Condition, ...]:
        def routed(calls: Iterable[Call]) -> list[CallProperties]:
            every = map(CallProperties, calls)
            guard = replace(form, gains=())
            return [facts for facts in every if guard.admits(facts) and leaf_for(plan.tree, facts).name == variant.name]

        cases, found = routed(timed), list[Condition]()
        ran = cases + routed(call for call in widening.launched if call not in widening.slower)
        losses = routed(widening.slower)
        for loss in sorted(losses, key=lambda loss: min((_distance(loss, case) for case in cases), default=0)):
            if all(condition.holds(loss) for condition in found):
                left = [facts for facts in ran if all(each.holds(facts) for each in found)]
                found += _keeping_out(loss, cases, left)
        return tuple(found)

    variants = (
        replace(v, forms=tuple(replace(f, gains=gains(v, v.widening, f)) for f in v.forms)) if v.widening else v
        for v in plan.variants
    )
    return replace(plan, variants=tuple(variants))


def _keeping_out(
    loss: CallProperties, cases: Sequence[CallProperties], ran: Sequence[CallProperties]
) -> Sequence[Condition]:
    """A dtype is kept out only at the sizes where it loses."""
    limits = one_limit(loss, cases, ran, round_between)
    if limits and isinstance(limits[0], cond.OneOf) and (alike := [each for each in ran if not limits[0].holds(each)]):
        return [cond.AnyOf((*limits, *one_limit(loss, alike, alike, round_between)))]
    return limits or excluding(loss, cases)


def widened(plan: DispatchPlan, timed: Sequence[Call]) -> DispatchPlan:
    """Until now each guard has kept to the calls that ran, which gives it corners to launch."""
    cases = [CallProperties(call) for call in timed]
    variants = [_with_needs_alone(variant, cases, _regime_limits(plan, variant)) for variant in plan.variants]
    tested = [c for variant in variants for form in variant.forms for c in (*form.conditions, *form.gains)]
    tested += [split.question for split in splits(plan.tree)]
    by_axis = {argument_of(size) for each in tested for size in sizes_in(each) if re.search(r"\d[])]$", size)}
    read = {path for each in tested for path in paths_in(each)}

    def with_structure(variant: Variant) -> Variant:
        if not (widening := variant.widening):
            return variant
        forms = [replace(form, structure=_structure(form, widening, read, by_axis)) for form in variant.forms]
        return replace(variant, forms=tuple(dict.fromkeys(forms)))

    ranks = {path: {len(case.tensors[path].shape) for case in cases if path in case.tensors} for path in by_axis}
    flattened = {
        path: min(ranks[path])
        for path in sorted(by_axis)
        if len(ranks[path]) == 1 and all(v.widening and v.widening.allows("leading axes", path) for v in variants)
    }
    return replace(plan, variants=tuple(map(with_structure, variants)), flattened=flattened)


def _regime_limits(plan: DispatchPlan, variant: Variant) -> list[Condition]:
    """The upper limits that the tree puts on all of its calls."""
    paths = [answers for leaf, answers in leaves(plan.tree) if leaf.name == variant.name]
    limits = [[question for question, yes in answers if yes and isinstance(question, cond.Within)] for answers in paths]
    return [
        limit
        for limit in itertools.chain(*limits)
        if all(any(own.size == limit.size and (own.max or 0) <= (limit.max or 0) for own in path) for path in limits)
    ]


def _with_needs_alone(variant: Variant, cases: Sequence[CallProperties], regime: Sequence[Condition]) -> Variant:
    if not (widening := variant.widening):
        return variant
    forms = []
    for form in variant.forms:
        conditions: Iterable[Condition] = form.conditions
        if widening.allows("unequal sizes"):
            conditions = _untied([*_by_axis(form.conditions, cases)], widening)
        narrowed = [
            each.options[0] for each in form.conditions if isinstance(each, cond.AnyOf) and not each.options[1:]
        ]
        needs = (need for each in conditions if (need := _need(each, widening, [*form.gains, *narrowed, *regime])))
        forms.append(replace(form, conditions=tuple(needs)))
    return replace(variant, forms=tuple(forms))


def _distance(call: CallProperties, other: CallProperties) -> float:
    return sum(abs(math.log1p(abs(n)) - math.log1p(abs(other.sizes.get(size, n)))) for size, n in call.sizes.items())


def _by_axis(conditions: Sequence[Condition], cases: Sequence[CallProperties]) -> Iterator[Condition]:
    for each in conditions:
        if isinstance(each, cond.Same) and each.term.aspect == "shape":
            ours, theirs = each.term.path, each.other.path
            rank = min(len(case.tensors[ours].shape) for case in cases if ours in case.tensors)
            yield from (cond.Equal(f"{ours}.shape[{axis}]", f"{theirs}.shape[{axis}]") for axis in range(rank))
        else:
            yield each


def _untied(conditions: Sequence[Condition], widening: Widening) -> Iterator[Condition]:
    """A size that merely happened to equal another gets that one's limits instead."""
    ties = {each.size: each.other for each in conditions if isinstance(each, cond.Equal) and each.factor == 1}
    for each in conditions:
        if not (isinstance(each, cond.Equal) and each.factor == 1):
            yield each
            continue
        root = each.other
        while root in ties:
            root = ties[root]
        limits = [] if widening.allows("follows", each.size) else [c for c in conditions if root in sizes_in(c)]
        if root.endswith(".numel()") or any(isinstance(limit, cond.AnyOf) for limit in limits):
            yield each
            continue
        for limit in limits:
            if isinstance(limit, cond.Within):
                yield replace(limit, size=(each.size,))
            elif isinstance(limit, cond.MultipleOf | cond.PowerOfTwo):
                yield replace(limit, size=each.size)
            elif isinstance(limit, cond.Equal) and limit.factor != 1:
                yield from [each] * (limit.size == root)


def _need(condition: Condition, widening: Widening, staying: Sequence[Condition]) -> Condition | None:
    """What is left of a condition, beside some that stay."""
    allows = widening.allows
    match condition:
        case cond.Within((size,)) | cond.MultipleOf(size) | cond.PowerOfTwo(size) if allows("any value", size):
            return None
        case cond.Within((size,), low, high) if size.endswith(".numel()"):
            # It keeps offsets within int32, which the checks compare with the original's wherever a size may grow.
            axes = f"{argument_of(size)}.shape["
            is_free = any(kind == "larger" and key.startswith(axes) for kind, key in widening.free)
            return None if is_free else condition
        case cond.Within((size,), low, high):
            limits = [each.max for each in staying if isinstance(each, cond.Within) and each.size == (size,)]
            is_idle = allows("larger", size) or (high is not None and any(n is not None and n <= high for n in limits))
            low, high = None if allows("smaller", size) else low, None if is_idle else high
            return None if low is high is None else cond.Within((size,), low, high)
        case cond.MultipleOf(size) | cond.PowerOfTwo(size):
            is_free = allows("ragged", size)
        case cond.Equal(size):
            # Otherwise the limits on the other size reach this one only through the equality.
            needs_no_limit = allows("follows", size) or (allows("larger", size) and allows("ragged", size))
            is_free = allows("unequal sizes") and needs_no_limit
        case cond.Same(term):
            is_free = term.aspect != "shape" and _allows_any(widening, term)
        case cond.OneOf(terms):
            is_free = all(_allows_any(widening, term) for term in terms)
        case cond.Sign(path):
            is_free = allows("any value", path)
        case cond.Aligned(_, declared):
            is_free = allows("any layout") and not declared
        case cond.NoGradient():
            is_free = allows("gradients")
        case _:
            is_free = False
    return None if is_free else condition


def _allows_any(widening: Widening, term: cond.Term) -> bool:
    if term.aspect in ("dtype", "layout"):
        return widening.allows("any dtype" if term.aspect == "dtype" else "any layout")
    return widening.allows("any value", term.path)


def _structure(form: CallStructure, widening: Widening, read: Collection[str], by_axis: Collection[str]) -> Structure:
    """Those that the variant needs, and those without which another test could raise on a valid call."""
    read = {*read, *filter(None, [form.device_of])}
    while parents := {parent for path in read if (parent := parent_of(path))} - read:
        read |= parents
    kept: list[cond.IsA | cond.OneOf] = []
    for each in form.structure:
        path = each.path
        if isinstance(each, cond.OneOf) and each.terms[0].aspect == "rank":
            is_harmless = widening.allows("any rank", path) and path not in by_axis
            kept += [] if is_harmless or widening.allows("one rank", path) else [each]
        elif widening.allows("one kind", path) or (widening.allows("any kind", path) and path not in read):
            continue
        elif isinstance(each, cond.IsA) and widening.allows("int or float", path):
            kept.append(cond.IsA(path, "number"))
        else:
            kept.append(each)
    return tuple(kept)
