"""Writes a run's files, and sums the run up as an OptimizeResult."""

from collections.abc import Iterator

from teco.dispatch.plan import ORIGINAL
from teco.dispatch.routes import not_served_in_words, served_in_words
from teco.evaluation.evaluator import Evaluator
from teco.hardware.cost import model_error
from teco.orchestration.budget import Budget
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.against_torch import against_torch, suite_verdict
from teco.orchestration.finishing.file_change import FileChange
from teco.orchestration.finishing.finisher import EmittedModule
from teco.orchestration.finishing.no_gain import kernels_out_of_reach, why_no_gain
from teco.orchestration.finishing.serves_gaps import serves_gaps
from teco.orchestration.finishing.tables import FinishedEntry
from teco.records.profile import Finding
from teco.records.results import OptimizedCase, OptimizeResult
from teco.records.timing import geometric_mean
from teco.tools.diagnosis import diagnose
from teco.tools.ncu import Ncu


def conclude(
    context: OptimizationContext,
    evaluator: Evaluator,
    emitted: EmittedModule,
    budget: Budget,
    ncu: Ncu,
    stopped: str | None,
) -> OptimizeResult:
    workload = evaluator.workload
    cases = _cases(context, evaluator, emitted)
    is_in_a_hurry, torch = budget.interrupted.is_set() or budget.is_short_of_time, None
    if workload.in_torch:
        cases, torch = against_torch(evaluator, emitted, cases, hurried=is_in_a_hurry)
    gains = [case.baseline_ms / case.ms for case in cases]
    speedup = (
        max(geometric_mean(gains, context.weights), 1.0) if max(gains) > context.started.margin or not torch else 1.0
    )
    change, entry = FileChange(evaluator, [(workload, emitted.plan)]), FinishedEntry(evaluator, emitted.plan, cases)
    files = change.write(
        context.path.parent, "optimized", context.note, entries=[entry], has_gain=speedup > 1 or not torch
    )
    by_tuning = context.speedups(node for node in context.nodes.values() if not context.last_rewrite(node))
    tuning_gains = [min(gain, max(tuned or 1.0, 1.0)) for gain, tuned in zip(gains, by_tuning, strict=True)]
    limit = stopped if stopped in (budget.stop_reason(), budget.spent_reason()) else None
    return OptimizeResult(
        run_id=context.started.run_id,
        timing=evaluator.timing,
        speedup=speedup,
        module=files.module,
        cases=cases,
        gpu=evaluator.gpu.name,
        journal=str(context.path),
        test=files.test,
        patch=files.patch,
        configs=files.configs,
        patched_tables=files.patched_tables,
        tuning_speedup=1.0 if torch else geometric_mean(tuning_gains, context.weights),
        estimate_error=estimate_error(evaluator),
        stopped=stopped,
        interrupted=budget.interrupted.is_set(),
        not_checked=emitted.not_checked,
        notes=(*workload.notes, *_reach_notes(context), *context.notes, *emitted.plan.notes, *files.table_notes),
        findings_before=context.started.findings,
        findings_after=_findings_after(context, evaluator, emitted, None if is_in_a_hurry else ncu),
        model=context.settings.model,
        usage=context.usage,
        trials=sum(len(node.trials) for node in context.nodes.values()),
        seconds=budget.seconds,
        file=workload.file,
        target=workload.target.name,
        patch_root=files.patch_root,
        reason=None if speedup > 1 else why_no_gain(context, evaluator.gpu, emitted.obstacles, limit, cases),
        cuda_graph=context.settings.cuda_graph,
        served=tuple(served_in_words(emitted.plan)),
        not_served=(*serves_gaps(evaluator, emitted.plan), *not_served_in_words(emitted.plan)),
        torch=torch,
        suite=suite_verdict(evaluator, emitted),
        solution=files.solution,
    )


def estimate_error(evaluator: Evaluator) -> str | None:
    return str(model_error(evaluator.gpu)) if evaluator.timing == "estimated" else None


def _cases(context: OptimizationContext, evaluator: Evaluator, emitted: EmittedModule) -> tuple[OptimizedCase, ...]:
    workload = evaluator.workload
    strategies = {c: context.described(context.nodes[each.node]).name for each in emitted.chosen for c in each.cases}
    regimes = {case: regime.description for regime in emitted.plan.regimes() for case in regime.cases}
    references = _reference_times(evaluator)
    cases, is_graph = [], evaluator.harness.device.cuda_graph
    for index, (item, original) in enumerate(zip(workload.cases, emitted.baseline or context.baseline, strict=True)):
        confirmed = emitted.confirmations[index] if emitted.confirmations else None
        # A difference within the noise, or the cost model's error, is not reported as one.
        gain = (
            confirmed.gain
            if confirmed and index in strategies and confirmed.gain.clears(context.started.margin)
            else None
        )
        host = confirmed.host_us if confirmed and confirmed.host_us else (None, None)
        cases.append(
            OptimizedCase(
                case=item.case.label,
                baseline_ms=gain.original_ms if gain else original.ms,
                ms=gain.candidate_ms if gain else original.ms,
                strategy=strategies.get(index, ORIGINAL),
                regime=regimes.get(index, "") if index in strategies else "",
                speedup_interval=gain.interval if gain and evaluator.timing == "measured" else None,
                baseline_host_us=host[0],
                host_us=host[1],
                torch_reference_ms=references[index],
                host_bound=bool(gain and confirmed and confirmed.is_host_bound) and not is_graph,
            )
        )
    return tuple(cases)


def _reference_times(evaluator: Evaluator) -> list[float | None]:
    """If torch is faster, the user should know. The cost model is no judge of a vendor's library."""
    harness, workload = evaluator.harness, evaluator.workload
    if not (workload.has_reference and harness.device.real):
        return [None] * len(workload.cases)
    profiles = harness.profile(None, [item.case for item in workload.cases], workload.mode, real=True, reference=True)
    return [profile.time.ms if profile.time else None for profile in profiles]


def _findings_after(
    context: OptimizationContext, evaluator: Evaluator, emitted: EmittedModule, ncu: Ncu | None
) -> tuple[Finding, ...]:
    if not emitted.chosen:
        return context.started.findings
    cases = evaluator.workload.cases
    firsts = {each.cases[0]: each for each in emitted.chosen if each.cases}
    counters = [
        ncu.profile(firsts[index].leader.source, item.case, f"winner-{index}") if ncu and index in firsts else None
        for index, item in enumerate(cases)
    ]
    return diagnose(evaluator.gpu, evaluator.profile([emitted.module])[0], counters)


def _reach_notes(context: OptimizationContext) -> Iterator[str]:
    if beyond := kernels_out_of_reach(context):
        yield f"these kernels are checked and timed, but are out of the search's reach: {', '.join(beyond)}"
