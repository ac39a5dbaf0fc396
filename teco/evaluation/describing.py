"""Turns what the worker found in a spec into a workload, by building each case's inputs without their values."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from teco.evaluation.harness import Harness
from teco.evaluation.served_calls import added_cases
from teco.evaluation.verification.sizing import needs_gradients
from teco.hardware.gpus import Gpu
from teco.records.calls import Call
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.verdict import Fault
from teco.records.workload import Case, TimedCase, Workload
from teco.source.outline import Outline
from teco.workload.discovery import KernelFile


def describe_workload(file: KernelFile, harness: Harness) -> Workload:
    """With every call as a case. Nothing has been timed yet."""
    found, seen, cases = harness.found, harness.found.discovery, _describe_cases(file, harness)
    checks = seen.checks
    added, not_covered = added_cases(harness, cases)
    cases += added
    if seen.guessed_sizes:
        cases, checks = _labelled(cases), _labelled_checks(harness, checks)
    wants_gradients = any(needs_gradients(item.call) for item in cases if not item.case.added)
    workload = Workload(
        file=str(file.path),
        source=file.library.source,
        target=seen.target,
        origin=found.origin,
        cases=tuple(cases),
        checks=checks,
        mode=seen.mode or ("forward_backward" if wants_gradients else "forward"),
        has_reference=seen.has_reference,
        has_compare=seen.has_compare,
        scratch=seen.scratch,
        edit=seen.edit,
        tests=seen.tests,
        notes=seen.notes,
        entries=seen.entries,
        separate_spec=file.spec is not None and file.spec.file != str(file.path),
        guessed_sizes=seen.guessed_sizes,
        never=seen.never,
        not_covered=tuple(not_covered),
        in_torch=harness.in_torch,
        problem=file.problem,
    )
    if not file.outline.foreign_names():  # or else `edit` may name another file's code
        require_editable(workload)
    return workload


def require_editable(workload: Workload) -> None:
    if unknown := sorted(set(workload.edit) - Outline(workload.source).definitions().keys()):
        name = Path(workload.file).name
        raise InputError(f"`edit` names {unknown[0]!r}, which is not a function or class of {name}")


def _describe_cases(file: KernelFile, harness: Harness) -> list[TimedCase]:
    discovery = harness.found.discovery
    seen = harness.observe(None, [Probe(Inputs(case), dry=True, launch=False) for case in discovery.cases])
    cases = []
    for case, item, weight in zip(discovery.cases, seen, discovery.weights or [1.0] * len(seen), strict=True):
        if item.fault and item.fault.kind == "unsupported" and harness.device.real:  # they need real values
            [item] = harness.observe(None, [Probe(Inputs(case), launch=False)], real=True)
        if item.call is None:
            context = f"{file.path.name}: the inputs of {case.label} cannot be built"
            raise refusal(context, item.fault or Fault("crash", ""))
        cases.append(TimedCase(case, item.call, weight))
    for name in discovery.scratch:
        if not any(name in item.call.tensors() for item in cases):
            raise InputError(f"`scratch` names {name!r}, which is not a tensor argument of {discovery.target.name}")
    known = {name for item in cases for name in (*item.call.tensors(), *item.case.sizes)}
    known |= {
        each.path
        for item in cases
        for each in item.call.arguments
        if each.kind == "scalar" and type(each.value) in (int, float)
    }
    if unknown := sorted({item.name for item in discovery.never} - known) if len(discovery.entries) < 2 else []:
        raise InputError(f"`never` names {unknown[0]!r}; choose from {', '.join(sorted(known))}")
    return cases


def refusal(context: str, fault: Fault) -> TecoError:
    """The error to raise when the user's own code has this fault."""
    if fault.missing_api:
        return InputError(f"the original cannot run here: {fault.of_original}")
    if fault.kind == "unsupported":
        return UncheckableError(f"{context} on the virtual GPU, and needs a real one: {fault.message}")
    return InputError(f"{context}: {fault.message}")


def memory_fault(size: int, gpu: Gpu) -> Fault | None:
    message = f"its tensors take {size / 2**30:.0f} GB, more than the GPU has"
    return Fault("out_of_memory", message) if size > gpu.memory_bytes else None


def _labelled_checks(harness: Harness, checks: Sequence[Case]) -> tuple[Case, ...]:
    seen = harness.observe(None, [Probe(Inputs(case), dry=True, launch=False) for case in checks])
    built = [TimedCase(case, item.call) for case, item in zip(checks, seen, strict=True) if item.call]
    return tuple(item.case for item in _labelled(built))


def _labelled(cases: Sequence[TimedCase]) -> list[TimedCase]:
    """A recorded case's keywords have made-up names, so its shapes say more. Options tell equal shapes apart."""
    shapes = [_shapes(item.call) for item in cases]
    labels: list[str] = []
    for item, shown in zip(cases, shapes, strict=True):
        alike = [other.call.arguments for other, same in zip(cases, shapes, strict=True) if same == shown]
        own = [each for each in item.call.arguments if any(each not in arguments for arguments in alike)]
        named = own if own or shown else item.call.arguments
        options = [f"{each.path}={each.value!r}" for each in named if each.kind == "scalar"][:3]
        label = ", ".join(filter(None, [shown, *options])) or item.case.label
        labels.append(f"{label} ({len(labels) + 1})" if label in labels else label)
    return [replace(item, case=replace(item.case, label=label)) for item, label in zip(cases, labels, strict=True)]


def _shapes(call: Call) -> str:
    shapes: dict[str, str] = {}
    for path, meta in call.tensors().items():
        shapes.setdefault("x".join(map(str, meta.shape)) + f" {meta.dtype}", path)
    return ", ".join([f"{path} {shape}" for shape, path in shapes.items()][:3])
