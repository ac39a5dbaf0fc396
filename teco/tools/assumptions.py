"""Finds which of Inductor's assumptions about sizes its code needs. Most rule out a case that it treats alike."""

import ast
import random
import re
from collections.abc import Mapping, Sequence

from teco.evaluation.verification.checks import MEDIUM
from teco.evaluation.verification.sizing import SizeModel, Sizes
from teco.evaluation.verification.verifier import Verifier
from teco.records.calls import Scalar
from teco.records.domain import DomainTest
from teco.records.jobs.probe import Inputs

_SAMPLES = 600
_COUNTEREXAMPLES = 2  # that are tried for each test
_NOT_ZERO_OR_ONE = re.compile(r".* != [01]")


def needed_tests(tests: Sequence[DomainTest], source: str, model: SizeModel, verifier: Verifier) -> list[DomainTest]:
    """A test goes if the source matches the original on small calls that fail it, or if it says nothing new."""
    points = _samples(model)
    values = [_numbers_at(model, point) for point in points]
    doubted = [test for test in tests if _is_inequality(test)]
    failing = {test: [at for at, each in enumerate(values) if not test.passes(each)] for test in doubted}
    small = [at for at, each in enumerate(values) if model.elements(points[at]) <= MEDIUM]
    small = [at for at in small if all(test.passes(values[at]) for test in tests if test not in failing)]
    chosen = {test: [at for at in small if at in failing[test]][:_COUNTEREXAMPLES] for test in doubted}
    wanted = sorted({at for each in chosen.values() for at in each})
    tried = dict(
        zip(wanted, verifier.try_calls(source, [Inputs(model.case(points[at]), 1) for at in wanted]), strict=True)
    )

    def is_needless(test: DomainTest) -> bool:
        if not failing[test]:  # a sample may miss the one value that a test rules out, but not the ends of a range
            return "!=" not in test.code or bool(_NOT_ZERO_OR_ONE.fullmatch(test.code))
        trials = [
            each
            for each in map(tried.get, chosen[test])
            if each and each.call and not test.passes(each.call.readable())
        ]
        outcomes = {each.outcome for each in trials}
        return "matches" in outcomes and outcomes <= {"matches", "refused", "undefined"}

    kept = [test for test in dict.fromkeys(tests) if test not in failing or not is_needless(test)]
    for test in list(kept):
        if any(other is not test and _implies(other, test, values) for other in kept):
            kept.remove(test)
    return kept


def _samples(model: SizeModel) -> list[Sizes]:
    """From the least that the original takes: first some with each size near that, and then sizes of every order."""
    chance, least = random.Random(0), {name: model.least(name) for name in model.floors}
    steps = {name: 1 if model.is_free(name) else floor for name, floor in model.floors.items()}
    reaches = [min(2 ** (at // 12), 2**31) for at in range(_SAMPLES)]
    drawn = [
        {name: n + steps[name] * int(reach ** chance.random() - 0.5) for name, n in least.items()} for reach in reaches
    ]
    return [*drawn, *(least | {name: steps[name] * 2**40} for name in least)]  # and each beyond any 32-bit offset


def _numbers_at(model: SizeModel, sizes: Sizes) -> dict[str, Scalar]:
    call = model.base.call
    return call.readable() | {key: round(model.predict(key, sizes)) for key in call.sizes()}


def _is_inequality(test: DomainTest) -> bool:
    return all(".shape[" in key for key in test.reads) and "==" not in test.code


def _implies(one: DomainTest, other: DomainTest, values: Sequence[Mapping[str, Scalar]]) -> bool:
    """Of two upper limits, the one that always leaves less room."""
    rooms = []
    for test in (one, other):
        match ast.parse(test.code, mode="eval").body:
            case ast.Compare(left, [ast.LtE()], [right]) if _is_inequality(test):
                rooms.append(f"({ast.unparse(right)}) - ({ast.unparse(left)})")
    both = DomainTest(" <= ".join(rooms), (*one.reads, *other.reads))
    return len(rooms) == 2 and all(map(both.passes, values))
