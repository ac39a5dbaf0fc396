"""Derives a variant's guard, which admits only calls like those on which it was verified and timed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from teco.dispatch import conditions as cond
from teco.dispatch.conditions import (
    Aspect,
    CallProperties,
    Condition,
    Structure,
    Term,
    argument_of,
    equals,
    is_path,
    main_tensor,
    option_terms,
)
from teco.dispatch.exclusions import excluding, one_limit
from teco.dispatch.plan import CallStructure, Finalist, Variant, Widening
from teco.records.calls import Call
from teco.records.domain import Domain
from teco.records.workload import Target

# No single size may exceed the largest that ran, since it may set a tile or a grid. Their product may, a
# little, so that the shapes between a tall case and a wide one are served.
NUMEL_REACH = 4
_INT32_MAX = 2**31 - 1
LARGEST_OPTION = 8  # an integer that stays this small is an axis or a mode, not a size
_EXAMPLES = 6
_STRUCTURE_ASPECTS: dict[str, Aspect] = {"tensor": "rank", "sequence": "length", "dict": "keys", "module": "class"}
_ONE_VALUE = re.compile(r"(\S+) == -?[\d.e+-]+")  # a declared test that says all there is to say of an option

# A repr that was cut short cannot be compared, and one that shows a tensor would read GPU memory.
_OPAQUE = re.compile(r"^<.*[^>]$|^<function |.{200}| at 0x|tensor\(|array\(", re.DOTALL)


@dataclass(frozen=True)
class _Evidence:
    """What is known about a finalist on the calls that share one structure."""

    verified: list[CallProperties]
    timed: list[CallProperties]  # timed cases on which it ran
    probed: list[CallProperties]  # boundary samples on which it ran; they only widen size ranges
    faulted: list[CallProperties]
    reach: int = NUMEL_REACH  # a tensor may have this many times the elements of the largest that ran

    def values(self, size: str) -> list[int]:
        return [facts.sizes[size] for facts in (*self.verified, *self.timed)]

    def extent(self, size: str) -> tuple[int, int]:
        values = self.values(size) + [facts.sizes[size] for facts in self.probed]
        return min(values), max(values)


def guard_finalist(
    target: Target, finalist: Finalist, cases: Sequence[Call], probes: Sequence[tuple[Call, bool]] = ()
) -> Variant:
    """Gives a finalist its guard. `probes` are further timed calls, each with whether the finalist ran on it."""
    outcomes = [(call, time is not None) for call, time in zip(cases, finalist.times, strict=True)]

    def matching(structure: Sequence[Condition], calls: Sequence[Call]) -> list[CallProperties]:
        inside = (CallProperties(call) for call in calls if finalist.domain.admits(call))
        return [facts for facts in inside if all(condition.holds(facts) for condition in structure)]

    ran = [call for call, succeeded in outcomes if succeeded]
    widening = finalist.widening or Widening()
    probes = [*probes, *((call, True) for call in widening.launched)]
    forms = []
    for structure in dict.fromkeys(structure_of(target, CallProperties(call)) for call in ran):
        timed = matching(structure, ran)
        verified = [
            facts
            for facts in matching(structure, [*finalist.verified, *widening.matched])
            if _guardable(facts, widening) and any(_empty(facts) <= _empty(case) for case in timed)
        ]
        # An object is compared either as a torch constant or by its repr, not as both.
        verified = [facts for facts in verified if option_terms(facts) == option_terms(verified[0])]
        if verified:
            probed = matching(structure, [call for call, succeeded in probes if succeeded])
            faulted = matching(structure, [call for call, succeeded in (*outcomes, *probes) if not succeeded])
            faulted += matching(structure, finalist.unlaunchable)
            evidence = _Evidence(verified, timed, probed, faulted, 1 if widening.overflows_early else NUMEL_REACH)
            forms.append(_guard_for_structure(structure, evidence, finalist))
    admitted = [c for c in dict.fromkeys(finalist.verified) if any(form.admits(CallProperties(c)) for form in forms)]
    examples = admitted[:: math.ceil(len(admitted) / _EXAMPLES) or 1]
    name, source, description = finalist.name, finalist.source, finalist.description
    return Variant(name, source, tuple(forms), description, tuple(examples), widening=finalist.widening)


def structure_of(target: Target, facts: CallProperties) -> Structure:
    """The conditions on a call's argument kinds, classes, ranks and lengths, each container before its items."""
    packed = {p.name: p.kind for p in target.parameters if p.kind in ("var_positional", "var_keyword")}
    structure: list[cond.IsA | cond.OneOf] = [
        equals(Term(name, "keys" if kind == "var_keyword" else "length"), facts) for name, kind in packed.items()
    ]
    for path, kind in facts.kinds.items():
        if path in packed:
            continue
        structure.append(cond.IsA(path, kind))
        if kind in _STRUCTURE_ASPECTS:
            structure.append(equals(Term(path, _STRUCTURE_ASPECTS[kind]), facts))
    return tuple(structure)


def is_opaque(text: str) -> bool:
    return _OPAQUE.search(text) is not None


def _guardable(facts: CallProperties, widening: Widening) -> bool:
    objects = [str(facts.values[path]) for path, kind in facts.kinds.items() if kind == "object"]
    return (
        all(is_path(path) for path in facts.kinds)
        and all(tensor.dtype.isidentifier() for tensor in facts.tensors.values())
        and (widening.same_code or not any(map(is_opaque, objects)))
    )


def _empty(facts: CallProperties) -> set[str]:
    return {path for path, tensor in facts.tensors.items() if tensor.numel == 0}


def _guard_for_structure(structure: Structure, evidence: _Evidence, finalist: Finalist) -> CallStructure:
    typical, verified, domain = evidence.timed[0], evidence.verified, finalist.domain
    main, groups = main_tensor(typical), [option_terms(verified[0])]
    if finalist.widening:  # its trials change one thing at a time
        dtypes = [term for term in groups[0] if term.aspect == "dtype"]
        floats = [term for term in dtypes if any("float" in str(term.read(facts)) for facts in verified)]
        others = [term for term in groups[0] if term not in floats]
        has_unread = any(freedom == "unread" for freedom, _ in finalist.widening.free)
        if finalist.widening.same_code:  # dtypes matter for the size of its tiles, and for what is left unread
            floats = floats if has_unread else [term for term in dtypes if term.path == main]
            others = [term for term in others if term not in dtypes]
        groups = [floats, *([term] for term in others)]
    # Shrinking a call can change what its layout is called, and the timed ones are checked by their addresses.
    laid_out = [*verified, *evidence.timed]
    conditions = [
        *(condition for terms in groups for condition in _combinations(terms, verified)),
        *_combinations([Term(path, "layout") for path in typical.tensors], laid_out),
        *_alignment(laid_out, domain),
        *_gradients(evidence.timed if finalist.widening and finalist.widening.wrong_gradients else verified),
        *_floats(evidence),
        *_sizes(evidence, domain),
    ]
    fixed = {(Term(found[1], "value"),) for test in domain.tests if (found := _ONE_VALUE.fullmatch(test.code))}
    conditions = [each for each in conditions if not (isinstance(each, cond.OneOf) and each.terms in fixed)]
    conditions += map(cond.Declared, domain.tests)
    for fault in evidence.faulted:
        if all(condition.holds(fault) for condition in conditions):
            ran = [f for f in (*evidence.timed, *evidence.probed) if all(each.holds(f) for each in conditions)]
            plain = one_limit(fault, evidence.timed, ran) if finalist.widening else ()
            added = [cond.AnyOf(plain)] if plain else excluding(fault, ran)  # which no widening drops
            conditions = [each for each in conditions if not any(_tightens(new, each) for new in added)] + added
    return CallStructure(structure, tuple(conditions), main)


def _tightens(new: Condition, old: Condition) -> bool:
    """Whether both are one limit on the same side of a size. The old one has let the fault in, so it is the looser."""
    match new, old:
        case cond.AnyOf([cond.Within() as a]), cond.AnyOf([cond.Within() as b]):
            return (a.size, a.min is None, a.max is None) == (b.size, b.min is None, b.max is None)
    return False


def _combinations(terms: Sequence[Term], calls: Sequence[CallProperties]) -> Iterator[Condition]:
    """Admits exactly the combinations of values seen. Independent or duplicate terms get conditions of their own."""
    columns = {term: tuple(str(term.read(facts)) for facts in calls) for term in terms}

    def rows(some: Sequence[Term]) -> tuple[tuple[str, ...], ...]:
        return tuple(sorted({tuple(columns[term][i] for term in some) for i in range(len(calls))}))

    table: list[Term] = []
    repeats = []
    for term in terms:
        duplicate = next((t for t in table if t.aspect == term.aspect and columns[t] == columns[term]), None)
        if duplicate and len(set(columns[term])) > 1:
            repeats.append(cond.Same(term, duplicate))
        else:
            table.append(term)
    for term in list(table):
        others = [other for other in table if other != term]
        if len(rows(table)) == len(rows([term])) * len(rows(others)):
            table = others
            if rows([term]) != (("False",), ("True",)):
                yield cond.OneOf((term,), rows([term]))
    if table:
        yield cond.OneOf(tuple(table), rows(table))
    yield from repeats


def _alignment(verified: Sequence[CallProperties], domain: Domain) -> Iterator[Condition]:
    always = tuple(path for path in verified[0].tensors if all(f.tensors[path].aligned for f in verified))
    if always:
        yield cond.Aligned(always, declared=bool(domain.aligned))


def _gradients(verified: Sequence[CallProperties]) -> Iterator[Condition]:
    never = tuple(
        path
        for path in verified[0].tensors
        if any(re.search("float|complex", facts.tensors[path].dtype) for facts in verified)
        and not any(facts.tensors[path].requires_grad for facts in verified)
    )
    if never:
        yield cond.NoGradient(never)


def _floats(evidence: _Evidence) -> Iterator[Condition]:
    """A float that never varied may be hard-coded in the variant. One that did keeps its sign: 0 often means off."""
    first = evidence.verified[0]
    for path in (path for path, kind in first.kinds.items() if kind == "float"):
        if all(f.values[path] == first.values[path] for f in (*evidence.verified, *evidence.timed)):
            yield equals(Term(path, "value"), first)
            continue
        signs = tuple(s for s in (-1, 0, 1) if any(cond.Sign(path, (s,)).holds(f) for f in evidence.verified))
        if 0 < len(signs) < 3:
            yield cond.Sign(path, signs)


def _sizes(evidence: _Evidence, domain: Domain) -> Iterator[Condition]:
    typical = evidence.timed[0]
    numels = [f"{path}.numel()" for path in typical.tensors]
    same_shapes = _same_shapes(evidence)
    yield from same_shapes
    # A tensor with another's shape needs no size limits of its own, unless the domain has a rule for them.
    covered = {same.term.path for same in same_shapes} - {argument_of(rule.size) for rule in domain.sizes}
    axes = [
        f"{path}.shape[{axis}]"
        for path, tensor in typical.tensors.items()
        if path not in covered
        for axis in range(len(tensor.shape))
    ]
    integers = [size for size in typical.sizes if size in typical.kinds]
    free: list[str] = []
    for size in axes + integers:
        values = evidence.values(size)
        varies = len(set(values)) > 1
        relation = _relation(size, free + numels * (size in integers), evidence) if varies else None
        if relation:
            yield relation
        elif size in integers and max(map(abs, values)) <= LARGEST_OPTION:
            yield cond.OneOf((Term(size, "value"),), tuple((repr(value),) for value in sorted(set(values))))
        else:
            yield cond.Within((size,), *evidence.extent(size))
            if varies:
                yield from _divisibility(size, values)
                free.append(size)
        for rule in (rule for rule in domain.sizes if rule.size == size):
            # A size's own range and divisor come from calls inside the domain. A derived size has neither.
            if relation:
                yield cond.Within((size,), rule.min, rule.max)
            if (1 if relation else _power_of_two_in(values)) % rule.multiple_of:
                yield cond.MultipleOf(size, rule.multiple_of)
    yield from _element_counts(evidence)


def _same_shapes(evidence: _Evidence) -> list[cond.Same]:
    """Each tensor that always had the shape of an earlier one."""
    shapes = [Term(path, "shape") for path, tensor in evidence.timed[0].tensors.items() if len(tensor.shape) > 1]
    same_shapes = []
    for index, shape in enumerate(shapes):
        pairs = (cond.Same(shape, earlier) for earlier in shapes[:index])
        same_shapes += [pair for pair in pairs if all(map(pair.holds, (*evidence.verified, *evidence.timed)))][:1]
    return same_shapes


def _relation(size: str, earlier: Sequence[str], evidence: _Evidence) -> cond.Equal | None:
    """An equality or a whole ratio that every call kept. One that only shrunk calls keep is a coincidence."""
    for other in earlier:
        if all(cond.Equal(size, other).holds(facts) for facts in (*evidence.verified, *evidence.timed)):
            return cond.Equal(size, other)
    for other in earlier:
        mine, theirs = evidence.timed[0].sizes[size], evidence.timed[0].sizes[other]
        if min(mine, theirs) > 0:
            ratio = (
                cond.Equal(size, other, mine // theirs) if mine > theirs else cond.Equal(other, size, theirs // mine)
            )
            if all(ratio.holds(facts) for facts in (*evidence.verified, *evidence.timed)):
                return ratio
    return None


def _divisibility(size: str, values: Sequence[int]) -> Iterator[Condition]:
    """A variant that only ran on multiples of a power of two has not shown that it masks a partial last block."""
    if all(value > 0 and value.bit_count() == 1 for value in values):
        yield cond.PowerOfTwo(size)
    elif (divisor := _power_of_two_in(values)) > 1:
        yield cond.MultipleOf(size, divisor)


def _power_of_two_in(values: Sequence[int]) -> int:
    common = math.gcd(*values)
    return common & -common


def _element_counts(evidence: _Evidence) -> Iterator[Condition]:
    bounded: list[list[int]] = []
    for path, tensor in evidence.timed[0].tensors.items():
        size = f"{path}.numel()"
        largest = evidence.extent(size)[1]
        limit = max(largest, min(largest * evidence.reach, _INT32_MAX))
        largest_admitted = math.prod(evidence.extent(f"{path}.shape[{axis}]")[1] for axis in range(len(tensor.shape)))
        if largest_admitted > limit and evidence.values(size) not in bounded:
            bounded.append(evidence.values(size))
            yield cond.Within((size,), max=limit)
