"""What a run recalls from the knowledge store, and the record that the store keeps of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from teco.agents.optimizer.strategist import Brief
from teco.evaluation.evaluator import Evaluator
from teco.knowledge import schema
from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.examples.credit import Credit
from teco.orchestration.examples.trials import Traits, config_traits
from teco.orchestration.measuring.measurement import profiles_of
from teco.orchestration.policy import unclaimed_gains
from teco.records.errors import InputError
from teco.records.profile import Finding
from teco.records.run.journal import JOURNAL_SUFFIX, Chosen, Step, Times
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import Advice, Config, Provenance
from teco.records.timing import Duration

if TYPE_CHECKING:
    from teco.llm.client import ChatModel


def recall(store: KnowledgeStore, evaluator: Evaluator, findings: Sequence[Finding]) -> schema.Recall:
    workload = evaluator.workload
    kernel = characterize(workload, evaluator.baseline, findings)
    calls = [item.call for item in workload.cases]
    triton, target = evaluator.environment.triton, workload.target.name
    return store.recall(evaluator.gpu, triton, kernel, fingerprint(workload), calls, findings, target)


def recalled_by(run: RunState) -> schema.Recall:
    """For a replay, which must take the same path whatever the store holds now."""
    started = run.started
    return schema.Recall(run.advice, started.hints, (), started.track_records, started.has_examples, started.correction)


def chosen_advice(
    model: "ChatModel", store: KnowledgeStore, brief: Brief, on_step: Callable[[str], None]
) -> tuple[Advice, ...]:
    """The brief's advice, with the examples that the model picks in place of those that the rules did."""
    from teco.agents.optimizer.choosing import choose_examples
    from teco.knowledge.retrieval.recall import with_examples

    kernel = characterize(brief.workload, brief.baseline, brief.findings)
    shortlist = store.shortlist(brief.gpu, brief.triton_version, kernel, brief.findings)
    return with_examples(brief.advice, choose_examples(model, brief, shortlist, on_step) if shortlist else ())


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
    credits = _credits(state)
    attempts = tuple(_attempt(state, node, credit) for node, credit in credits)
    launches = [launch for profile in started.baseline for launch in profile.launches]
    guesses = {guess for launch in launches for guess in launch.work.guesses if started.timing == "estimated"}
    times = [(case.baseline_ms, case.ms) for case in result.cases] if result else [(t.ms, t.ms) for t in state.baseline]
    record = schema.RunRecord(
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
        advice=schema.assess_advice(state.advice, attempts) if state.settings.model else (),
        cost=cost_of(state),
        margin=started.margin,
        guesses=tuple(sorted(guesses)),
    )
    counted = record.counted
    examples = (credit.example() for (_, credit), each in zip(credits, attempts, strict=True) if each in counted)
    return replace(record, examples=tuple(filter(None, examples)))


def cost_of(state: RunState) -> schema.Cost:
    seconds = state.finished.result.seconds if state.finished else 0.0
    return schema.Cost(seconds, state.usage.input_tokens, state.usage.output_tokens, state.usage.dollars)


def assessed_advice(state: RunState) -> tuple[schema.AdviceUse, ...]:
    """As in the run's record, for a report, which needs none of the rest."""
    if not state.settings.model:
        return ()
    attempts = [schema.Attempt(credit.strategy, _outcome(node, credit)) for node, credit in _credits(state)]
    return schema.assess_advice(state.advice, attempts)


def _credits(state: RunState) -> list[tuple[Node, Credit]]:
    """A stored winner that passes again is no new evidence for its family. Nor is a first version of PyTorch code."""
    tried = [node for node in state.nodes.values() if node.written and node.step.strategy.origin != "store"]
    tried = [node for node in tried if node.step.parent or not state.started.workload.in_torch]
    return [(node, credit) for node in tried if state.finished and not (credit := Credit(state, node)).only_confirms]


def _outcome(node: Node, credit: Credit) -> schema.Outcome:
    if not node.leaders:
        return "failed" if node.fault else "unchecked"
    return "won" if credit.won else "no_gain"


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


def _attempt(state: RunState, node: Node, credit: Credit) -> schema.Attempt:
    assert node.written is not None
    verdict = node.written.verdict
    mistakes = [schema.Mistake(each.fault, each.repaired) for each in node.written.setbacks]
    faults = [*(verdict.faults if verdict else ()), *(fault for each in node.rejections for fault in each.faults)]
    mistakes += [schema.Mistake(fault) for fault in faults if all(fault != known.fault for known in mistakes)]
    rejected = [each.config for each in node.rejections]
    unclaimed = unclaimed_gains(state, node)  # which are no evidence against the strategy either
    best = [None if case in unclaimed else gain for case, gain in enumerate(state.speedups([node]))]

    def trial(config: Config, times: Times, traits: Traits) -> schema.StoredTrial:
        # The tuner verifies whatever leads, so a trial that beat every leader was found to be wrong.
        pairs = zip(state.best_of([times]), best, strict=True)
        too_good = any((own or 0.0) > (led or 0.0) * state.started.margin for own, led in pairs)
        return schema.StoredTrial(config, () if too_good or config in rejected else times, traits)

    as_written, *tried = config_traits(state, node)
    trials = tuple(trial(each.config, each.times, traits) for each, traits in zip(node.trials, tried, strict=True))
    times = tuple(profile.time for profile in profiles_of(state, node.written.source or ""))
    start = schema.StoredTrial({}, times, as_written) if as_written else None
    speedups, gains = (tuple(best), credit.gains) if node.leaders else ((), ())
    return schema.Attempt(credit.strategy, _outcome(node, credit), speedups, tuple(mistakes), trials, gains, start)
