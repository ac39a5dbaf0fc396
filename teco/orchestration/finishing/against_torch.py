"""Sets the module for PyTorch code against its baselines: eager torch and, on a real GPU, torch.compile."""

import dataclasses
from collections.abc import Sequence

from teco.dispatch.plan import ORIGINAL
from teco.evaluation.evaluator import Evaluator, doubtful_guess
from teco.hardware.cost import estimate_torch_op
from teco.orchestration.finishing.finisher import EmittedModule
from teco.records.profile import CaseProfile
from teco.records.results import OptimizedCase, SuiteVerdict, TorchComparison
from teco.records.text import gist


def against_torch(
    evaluator: Evaluator, emitted: EmittedModule, cases: Sequence[OptimizedCase], *, hurried: bool
) -> tuple[tuple[OptimizedCase, ...], TorchComparison]:
    """The cases with the faster baseline, and with their true times also where Triton loses."""
    workload, harness = evaluator.workload, evaluator.harness
    timed = [item.case for item in workload.cases]
    compiled, why_not = _compiled_times(evaluator, hurried=hurried or not emitted.chosen)
    estimates = harness.profile(emitted.module, timed, workload.mode, real=False) if emitted.chosen else []
    updated = []
    for at, case in enumerate(cases):
        eager, ms = case.baseline_ms, case.ms
        share: float | None = 0.0
        if case.strategy != ORIGINAL and (confirmed := emitted.confirmations[at]):
            eager, ms = confirmed.gain.original_ms, confirmed.gain.candidate_ms
            ms = max(ms, eager) if doubtful_guess(estimates[at], evaluator.baseline[at]) else ms
            share = _triton_share(evaluator, estimates[at])
        fastest = min(eager, compiled[at] or eager)
        case = dataclasses.replace(case, speedup_interval=case.speedup_interval if fastest == eager else None)
        updated.append(
            dataclasses.replace(
                case, baseline_ms=fastest, ms=ms, eager_ms=eager, compiled_ms=compiled[at], triton_share=share
            )
        )
    in_triton = bool(estimates) and all(each.launches or each.fault for each in estimates)
    baselines = ("eager", "torch.compile") if any(compiled) else ("eager",)
    return tuple(updated), TorchComparison(baselines, why_not, in_triton)


def suite_verdict(evaluator: Evaluator, emitted: EmittedModule) -> SuiteVerdict | None:
    if not (problem := evaluator.workload.problem):
        return None
    met = {evaluator.verify(each.leader.source, "full").meets_suite_tolerance for each in emitted.chosen} - {None}
    return SuiteVerdict(problem.suite, str(problem.tolerance), all(met) if met else None)


def _compiled_times(evaluator: Evaluator, *, hurried: bool) -> tuple[list[float | None], str | None]:
    """With the reason if some are missing."""
    workload, harness = evaluator.workload, evaluator.harness
    if not harness.device.real or hurried:
        why_not = "the run ended without it" if harness.device.real else "it needs a real GPU"
        return [None] * len(workload.cases), why_not
    profiles = harness.profile(None, [item.case for item in workload.cases], workload.mode, real=True, compiled=True)
    failures = (f"it fails on {each.case}: {gist(each.fault.message)}" for each in profiles if each.fault)
    return [each.time.ms if each.time else None for each in profiles], next(failures, None)


def _triton_share(evaluator: Evaluator, estimate: CaseProfile) -> float | None:
    if not estimate.time:
        return None
    in_torch = sum(estimate_torch_op(evaluator.gpu, op) for op in estimate.torch_ops)
    return max(0.0, 1 - in_torch / estimate.time.ms)
