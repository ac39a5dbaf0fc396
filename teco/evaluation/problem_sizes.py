"""Tells a KernelBench problem's sizes from its other integers, and what an answer may assume about its calls."""

import dataclasses
import math
from collections.abc import Callable

from teco.evaluation.describing import describe_workload
from teco.evaluation.harness import Harness
from teco.evaluation.verification.sizing import learn_sizes
from teco.records.domain import Domain, SizeRule
from teco.records.workload import Workload
from teco.workload.discovery import KernelFile
from teco.workload.domain import domain_test
from teco.workload.problems.kernelbench import kernelbench_spec

_SMALLEST_WEIGHT_SIZE = 16  # a smaller integer that only shapes weights is a window's size, or is cheap to leave


def with_true_sizes(file: KernelFile, open_spec: Callable[[KernelFile], Harness]) -> KernelFile:
    """Fixes what shapes no tensor, such as a stride. Equal sizes that cannot shrink alone shrink together."""
    assert file.spec is not None
    harness = open_spec(file)
    cases = describe_workload(file, harness).cases
    [model] = learn_sizes(cases, lambda probes: harness.observe(None, probes), in_torch=harness.in_torch)
    sizes, fixed, tied = model.base.case.sizes, [], {}
    stuck = [name for name, value in sizes.items() if model.floors[name] == value and not model.is_free(name)]
    for name, value in sizes.items():
        axes = [key for key in model.followers[name] if ".shape[" in key]
        if not axes or (value < _SMALLEST_WEIGHT_SIZE and all("." in key.partition(".shape[")[0] for key in axes)):
            fixed.append(name)
        elif name in stuck:
            tied[name] = next(other for other in stuck if sizes[other] == value and other not in fixed)
    source = kernelbench_spec(file.library.source, fixed, tied)
    return dataclasses.replace(file, spec=dataclasses.replace(file.spec, source=source))


def within_problem(domain: Domain, workload: Workload) -> Domain:
    """A suite passes only new, contiguous tensors, none larger than its own, and never changes a module's options."""
    calls = [item.call for item in workload.cases]
    dense = [path for path in calls[0].tensors() if all(call.tensors()[path].contiguous for call in calls)]
    largest = {key: max(call.sizes()[key] for call in calls) for key in calls[0].sizes() if ".shape[" in key}
    own = {rule.size: rule for rule in domain.sizes}
    rules = own | {
        key: dataclasses.replace(rule, max=min(rule.max or size, size))
        for key, size in largest.items()
        if size and (rule := own.get(key, SizeRule(key)))
    }
    options = {path: calls[0].readable()[path] for path in calls[0].options() if "." in path}
    tests = [domain_test(f"{path} == {value}") for path, value in options.items() if math.isfinite(float(value or 0))]
    contiguous, aligned = (tuple(dict.fromkeys([*paths, *dense])) for paths in (domain.contiguous, domain.aligned))
    return Domain(tuple(rules.values()), contiguous, aligned, (*domain.tests, *tests))
