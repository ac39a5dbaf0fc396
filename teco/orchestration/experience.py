"""What a run recalls from the knowledge store, and the record that the store keeps of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from teco.evaluation.evaluator import Evaluator
from teco.knowledge import schema
from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.policy import unclaimed_gains
from teco.records.errors import InputError
from teco.records.profile import Finding
from teco.records.run.journal import JOURNAL_SUFFIX, Chosen, Step
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import Provenance
from teco.records.timing import Duration


def recall(store: KnowledgeStore, evaluator: Evaluator, findings: Sequence[Finding]) -> schema.Recall:
    workload = evaluator.workload
    kernel = characterize(workload, evaluator.baseline, findings)
    calls = [item.call for item in workload.cases]
    return store.recall(evaluator.gpu, evaluator.environment.triton, kernel, fingerprint(workload), calls, findings)


def stored_steps(winners: Sequence[schema.Winner]) -> list[Step]:
    return [Step("", replace(each.strategy, origin="store", expects=()), source=each.source) for each in winners]


def find_journal(run: str, store: KnowledgeStore) -> Path:
    """From a run's id, its journal, or its folder."""
    path = Path(run)
    journals = sorted(path.glob(f"*{JOURNAL_SUFFIX}")) if path.is_dir() else [path] if path.is_file() else []
    if len(journals) > 1:
        raise InputError(f"{run} holds {len(journals)} runs; name one of their journals")
    if journals:
        return journals[0].resolve()
    if not (journal := store.find_run(run).journal):
        raise InputError(f"{run} is an experiment, which has no journal")
    return Path(journal)


def run_record(state: RunState, journal: Path) -> schema.RunRecord:
    """Until a run has finished, the record only says where its journal is."""
    started, workload = state.started, state.started.workload
    result = state.finished.result if state.finished else None
    # A stored winner that passes again is no new evidence for its family.
    tried = [node for node in state.nodes.values() if node.written and node.step.strategy.origin != "store"]
    attempts = tuple(_attempt(state, node) for node in tried if result)
    times = [(case.baseline_ms, case.ms) for case in result.cases] if result else [(t.ms, t.ms) for t in state.baseline]
    return schema.RunRecord(
        run_id=started.run_id,
        time=started.time,
        status="finished" if result and not result.interrupted else "interrupted",
        journal=str(journal),
        file=workload.file,
        target=workload.target.name,
        fingerprint=fingerprint(workload),
        gpu=started.gpu,
        triton_version=started.triton_version,
        timing=started.timing,
        model=state.settings.model,
        characteristics=characterize(workload, started.baseline, started.findings),
        cases=tuple(
            schema.CaseResult(
                item.case.label,
                schema.Shape.of(item.call),
                Duration(before, started.timing),
                Duration(after, started.timing),
                item.weight,
            )
            for item, (before, after) in zip(workload.cases, times, strict=True)
        ),
        attempts=attempts,
        winners=tuple(_winner(state, each) for each in (state.finished.chosen if state.finished else ())),
        advice=schema.assess_advice(started.advice, attempts) if state.settings.model else (),
        cost=schema.Cost(
            result.seconds if result else 0.0, state.usage.input_tokens, state.usage.output_tokens, state.usage.dollars
        ),
    )


def _winner(state: RunState, chosen: Chosen) -> schema.Winner:
    node = state.nodes[chosen.node]
    leader = chosen.leader
    return schema.Winner(state.described(node), leader.source, leader.config, chosen.cases, _provenance(state, node))


def _provenance(state: RunState, node: Node) -> Provenance:
    """Code that is only recalled keeps its own. Built-in steps on top of a model's code leave it the model's."""
    strategies = [each.step.strategy for each in state.lineage(node)]
    if strategies[0].provenance:
        return strategies[0].provenance
    here = Provenance(state.started.run_id, state.started.time, "built_in")
    if any(each.origin == "model" for each in strategies):
        return replace(here, author="model", model=state.settings.model or "")
    recalled = strategies[-1].provenance
    return replace(here, author=recalled.author, model=recalled.model) if recalled else here


def _attempt(state: RunState, node: Node) -> schema.Attempt:
    assert node.written is not None
    verdict = node.written.verdict
    outcome: schema.Outcome = "won" if state.won(node) else "no_gain"
    if not node.leaders:
        outcome = "failed" if node.fault else "unchecked"
    mistakes = [schema.Mistake(each.fault, each.repaired) for each in node.written.setbacks]
    faults = [*(verdict.faults if verdict else ()), *(fault for each in node.rejections for fault in each.faults)]
    mistakes += [schema.Mistake(fault) for fault in faults if all(fault != known.fault for known in mistakes)]
    rejected = [each.config for each in node.rejections]
    unclaimed = unclaimed_gains(state, node)  # which are no evidence against the strategy either
    best = [None if case in unclaimed else gain for case, gain in enumerate(state.speedups([node]))]

    def trial(config: dict[str, int], times: tuple[Duration | None, ...]) -> schema.StoredTrial:
        # The tuner verifies whatever leads, so a trial that beat every leader was found to be wrong.
        pairs = zip(state.best_of([times]), best, strict=True)
        too_good = any((own or 0.0) > (led or 0.0) * state.started.margin for own, led in pairs)
        return schema.StoredTrial(config, () if too_good or config in rejected else times)

    trials = tuple(trial(each.config, each.times) for each in node.trials)
    return schema.Attempt(node.step.strategy, outcome, tuple(best) if node.leaders else (), tuple(mistakes), trials)
