"""The first Triton version of PyTorch code, which Inductor writes. It is a candidate like any other."""

import ast
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.harness import replies_of
from teco.evaluation.verification.checks import LARGEST, MEDIUM
from teco.evaluation.verification.option_values import other_values
from teco.evaluation.verification.sizing import SizeModel, Sizes
from teco.records.domain import Domain, DomainTest, SizeRule
from teco.records.errors import InputError
from teco.records.jobs.lowering import Lowering, VaryingSize
from teco.records.jobs.protocol import LoweringJob
from teco.records.run.strategy import Strategy
from teco.records.text import gist
from teco.records.workload import Workload
from teco.source.outline import Outline
from teco.source.parsing import parse
from teco.source.style.project_style import in_project_style
from teco.tools.assumptions import needed_tests
from teco.workload.domain import domain_source, domain_test, read_domain
from teco.workload.inductor.plain.module import plain_module

FROM_INDUCTOR = Strategy(
    "Inductor", "fusion", "Inductor's kernels in place of torch's operators", 1.0, origin="built_in"
)

_MOST_VERSIONS = 6
_ON_ONE_SIZE = re.compile(r"(\S+\.shape\[\d+\]) (?:(==|>=|<=) (\d+)|% (\d+) == 0)")
_PRODUCTS = {"aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm"}


@dataclass(frozen=True)
class FirstVersions:
    sources: tuple[str, ...]  # each has passed the quick checks
    failures: tuple[str, ...]  # why some timed cases have none


def first_versions(evaluator: Evaluator) -> FirstVersions:
    """One for the largest case of each kind of call, and more for the cases whose sizes those do not take."""
    sources, failures, cases = list[str](), list[str](), evaluator.workload.cases
    if changing := _changing_globals(evaluator.workload):
        return FirstVersions(
            (), (f"Inductor would compile in {changing[0]}, which the file changes; pass it as an argument",)
        )
    for model in evaluator.verifier.size_models:
        own = [item for item in cases if item.case in model.origins]
        for item in sorted(own, key=lambda item: -model.elements(model.members[model.origins.index(item.case)])):
            if len(sources) < _MOST_VERSIONS and not any(read_domain(each).admits(item.call) for each in sources):
                try:
                    sources.append(_version_for(evaluator, model, model.members[model.origins.index(item.case)]))
                except InputError as error:
                    failures.append(str(error))
                    break
    return FirstVersions(tuple(sources), tuple(dict.fromkeys(failures)))


def _changing_globals(workload: Workload) -> list[str]:
    statements = (node for node in ast.walk(parse(workload.source)) if isinstance(node, ast.Global))
    read = Outline(workload.source).read_by([workload.target.name.partition(".")[0]])
    return sorted(read.intersection(name for node in statements for name in node.names))


def _version_for(evaluator: Evaluator, model: SizeModel, sizes: Sizes) -> str:
    """Raises InputError with the reason if there is none."""
    workload, lowering = evaluator.workload, _lowering(evaluator, model, sizes)
    module = plain_module(workload, lowering, own_matmul=False)
    has_only_products = all(op.role != "arithmetic" for each in evaluator.baseline for op in each.torch_ops)
    if has_only_products and _PRODUCTS.intersection(module.left_to_torch):
        module = plain_module(workload, lowering, own_matmul=True)
    if not module.has_kernels:
        left = " and ".join(module.left_to_torch)
        raise InputError(
            f"Inductor has no Triton for {left}, and there is no other work" if left else "it does no work"
        )
    texts = (*lowering.tests, *_kind_of_call(evaluator, model), *_steering_integers(workload, model))
    assumed = [test for text in texts for test in _tests(text, model)]
    # Inductor takes no size to be 1, and assumes more than its code needs. The checks say if this code is an exception.
    for tests, least in ((needed_tests(assumed, module.source, model, evaluator.verifier), 1), (assumed, 2)):
        domain = _domain(model, tests, least)
        smallest = model.elements(model.inside(model.minimal(), domain, MEDIUM))
        if smallest > max(LARGEST, model.elements(model.minimal())):
            fixed = ", ".join(rule.size for rule in domain.sizes if rule.min == rule.max)
            raise InputError(f"Inductor's code fixes {fixed}, which leaves no call that is small enough to check")
        declared = domain_source(domain)
        source = in_project_style(workload.source, f"{module.source}\n\n{declared}", Path(workload.file))
        if (verdict := evaluator.verify(source)).status == "pass":
            return source
    reason = gist(str(next(iter(verdict.faults or verdict.not_checked[-1:]), "no values could be compared")), 400)
    raise InputError(f"Inductor's code does not pass the checks: {reason}")


def _lowering(evaluator: Evaluator, model: SizeModel, sizes: Sizes) -> Lowering:
    case = model.case({name: max(value, 2) if model.is_free(name) else value for name, value in sizes.items()})
    job = LoweringJob(evaluator.harness.subject(None, real=False), case, tuple(_varying(model)))
    outcome = evaluator.harness.pool.run(job, patience=3)
    if not (replies := replies_of(outcome, Lowering)):
        raise InputError(f"Inductor cannot lower it: {gist(outcome.fault.message if outcome.fault else '', 400)}")
    return replies[0]


def _varying(model: SizeModel) -> Iterator[VaryingSize]:
    """Sizes of a call are one if they are equal, and follow the same sizes of its case."""
    groups: dict[tuple[tuple[str, ...], int], list[str]] = {}
    for key, value in model.base.call.sizes().items():
        if drivers := tuple(name for name, keys in model.followers.items() if key in keys):
            groups.setdefault((drivers, value), []).append(key)
    for (drivers, value), keys in groups.items():
        keys.sort(key=lambda key: (".shape[" not in key, key.count(".")))
        name = drivers[0] if [model.base.case.sizes[each] for each in drivers] == [value] else keys[0]
        step = model.floors[name] if name in drivers and not model.is_free(name) else 1
        yield VaryingSize("_".join(re.findall(r"\w+", name.removeprefix("self."))), tuple(keys), step)


def _kind_of_call(evaluator: Evaluator, model: SizeModel) -> Iterator[str]:
    """What sets these calls apart from the workload's others, such as a dtype. The code is written for one of them."""
    own, varying = model.base.call.readable(), model.varying()
    others = [each.base.call.readable() for each in evaluator.verifier.size_models if each is not model]
    others += [item.call.readable() for item in evaluator.workload.cases if model.describes(item.call)]
    kinds = {item.path: item.kind for item in model.base.call.arguments}
    for key, value in own.items():
        if key not in varying and ".stride(" not in key and any(other.get(key, value) != value for other in others):
            if value is None or kinds.get(key) in ("tensor", "module", "sequence"):
                yield f"{key} is {'None' if value is None else 'not None'}"
            elif not isinstance(value, float) or math.isfinite(value):
                yield f"{key} == {value if str(value).startswith('torch.') else repr(value)}"


def _steering_integers(workload: Workload, model: SizeModel) -> list[str]:
    """Those that the code branches on. Like floats they are compiled in, and the checks try their other values."""
    integers, varying = model.base.call.sizes(), model.varying()
    paths = (item.path for item in other_values(workload.source, model.base.call, varying))
    return [f"{path} == {integers[path]}" for path in paths if path in integers]


def _tests(text: str, model: SizeModel) -> list[DomainTest]:
    """One that no guard can evaluate fixes the sizes that it reads."""
    try:
        return [domain_test(text)]
    except InputError:
        return [domain_test(f"{key} == {value}") for key, value in model.base.call.sizes().items() if key in text]


def _domain(model: SizeModel, tests: Sequence[DomainTest], least: int) -> Domain:
    """A limit on one size becomes a rule, since the checks can move their calls inside those."""
    lowest = {name: model.least(name) for name in model.floors}
    keys = [size.keys[0] for size in _varying(model) if ".shape[" in size.keys[0]]
    rules, others = {key: SizeRule(key, min=max(least, int(model.predict(key, lowest)))) for key in keys}, []
    for test in dict.fromkeys(tests):
        if not (found := _ON_ONE_SIZE.fullmatch(test.code)) or not int(found[3] or found[4]):
            others.append(test)
            continue
        key, relation, number = found[1], found[2], int(found[3] or found[4])
        rule = rules.get(key, SizeRule(key))
        low = number if relation == "==" else max(rule.min, number) if relation == ">=" else rule.min
        high = min(rule.max or number, number) if relation in ("==", "<=") else rule.max
        step = rule.multiple_of if relation else math.lcm(rule.multiple_of, number)
        rules[key] = dataclasses.replace(rule, min=low, max=high, multiple_of=step)
    dense = tuple(path for path, meta in model.base.call.tensors().items() if meta.contiguous and meta.shape)
    return Domain(tuple(rules.values()), dense, (), tuple(others))
