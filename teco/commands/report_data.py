"""Reads a run's journal into the data that its report shows."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from teco.hardware.cost import model_error
from teco.hardware.gpus import GPUS, installed_gpu
from teco.knowledge.claims import Lesson
from teco.llm.replies import read_reply
from teco.orchestration.compiled_code import distinct_launches, kept_ir, winner_profiles
from teco.orchestration.entry_folders import journals_with
from teco.orchestration.experience import assessed_advice
from teco.records import codec
from teco.records.errors import InputError
from teco.records.run.journal import Event, Finished, Planned, Resumed, Started, Step, Times, read_journal
from teco.records.run.model_calls import Exchange
from teco.records.run.state import RunState
from teco.records.text import one_line
from teco.records.timing import Duration
from teco.report.report_data import CompiledKernel, EntryRun, ModelCall, ReportData, TitledText

LARGEST_JOURNAL_MB = 200
_PLANNING = ("propose", "review")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_report_data(journal: Path, lessons: Mapping[str, Lesson]) -> ReportData:
    """`lessons` are the store's, by path."""
    if journal.is_file() and journal.stat().st_size > LARGEST_JOURNAL_MB * 10**6:
        raise InputError(f"{journal} is larger than the limit of {LARGEST_JOURNAL_MB} MB")
    events = read_journal(journal)
    try:
        state = RunState(events)
        _require_consistent(state)
        advice = assessed_advice(state) if state.finished else ()
    except (ValueError, LookupError, TypeError, ArithmeticError, AssertionError) as error:
        raise InputError(f"{journal} is damaged: its events do not fit together ({one_line(str(error))})") from None
    started, result = state.started, state.finished.result if state.finished else None
    gpu = installed_gpu(started.card) if started.card else GPUS.get(started.gpu)
    current_error = str(model_error(gpu)) if gpu and started.timing == "estimated" else None
    resumes_and_finishes = [event for event in events if isinstance(event, Resumed | Finished)]
    learned = result.lessons if result else ()
    return ReportData(
        state=state,
        gpu=gpu,
        estimate_error=result.estimate_error if result else current_error,
        calls=tuple(_model_calls(events)),
        kernels=tuple(_kernels(state, journal.parent)),
        advice_outcomes={use.path: use.outcome for use in advice},
        lessons=tuple(TitledText(path, lessons[path].text if path in lessons else "") for path in learned),
        went_on=result is not None and isinstance(resumes_and_finishes[-1], Resumed),
        entry_runs=tuple(_entry_runs(journal, started)),
    )


def _entry_runs(journal: Path, started: Started) -> Iterator[EntryRun]:
    for path in journals_with(journal):
        with contextlib.suppress(OSError, codec.DecodeError), path.open("rb") as lines:
            other = codec.loads_any(Event, lines.readline())
            if isinstance(other, Started) and other.workload.file == started.workload.file:
                yield EntryRun(other.workload.target.name, other.run_id)


def _require_consistent(state: RunState) -> None:
    started, nodes, count = state.started, state.nodes.values(), len(state.started.workload.cases)
    chosen = state.finished.chosen if state.finished else ()
    rows: list[Times] = [tuple(state.baseline), *(each.leader.times for each in chosen)]
    rows += [trial.times for node in nodes for trial in node.trials]
    rows += [leader.times for node in nodes for leader in node.leaders]
    if state.finished:
        rows.append(tuple(Duration(case.ms, state.finished.result.timing) for case in state.finished.result.cases))
    times = [time for row in rows for time in row if time]
    if not count or any(len(row) != count for row in rows):
        raise ValueError("its times are not one for each case")
    if not all(time.timing == started.timing and 0 < time.ms < math.inf for time in times):
        raise ValueError(f"not every time is {started.timing} and positive")
    named = {*(node.step.parent for node in nodes if node.step.parent), *(each.node for each in chosen)}
    if not named <= state.nodes.keys() or any(not 0 <= case < count for each in chosen for case in each.cases):
        raise ValueError("it names a strategy or a case that it lacks")


def _kernels(state: RunState, folder: Path) -> Iterator[CompiledKernel]:
    labels = [item.case.label for item in state.started.workload.cases]
    chosen = state.finished.chosen if state.finished else ()
    for owner, profiles in [(None, [*state.started.baseline]), *((c.node, winner_profiles(state, c)) for c in chosen)]:
        for launch in distinct_launches(profiles):
            using = {each.case for each in profiles if any(other.binary == launch.binary for other in each.launches)}
            cases = tuple(index for index, label in enumerate(labels) if label in using)
            yield CompiledKernel(owner, launch, cases, kept_ir(launch, folder))


def _model_calls(events: Sequence[Event]) -> list[ModelCall]:
    """Links calls to nodes: a planning call precedes its steps, and a writing call's label names the strategy."""
    calls: list[ModelCall] = []
    steps: list[Step] = []
    placed = 0  # the calls that came before the last plan
    for event in events:
        if isinstance(event, Planned):
            steps = [step for step in event.steps if step.source is None]
            planned = tuple(step.id for step in steps)
            calls[placed:] = [replace(c, planned=planned) if c.label in _PLANNING else c for c in calls[placed:]]
            placed = len(calls)
        elif isinstance(event, Exchange):
            wrote = tuple(step.id for step in steps if event.label == f"write {one_line(step.strategy.name, 48)}")
            calls.append(ModelCall(event.label, event.usage, _prompt(event.request), _reply(event.reply), wrote))
    return calls


def _prompt(request: str) -> tuple[TitledText, ...]:
    try:
        body = json.loads(request)
        messages = body.get("messages", body.get("input", ()))
        return tuple(TitledText(str(message["role"]), _text(message["content"])) for message in messages)
    except _UNREADABLE:
        return (TitledText("as sent", request),)


def _reply(completion: str) -> tuple[TitledText, ...]:
    try:
        reply = read_reply(json.loads(completion))
        passages = [TitledText("text", reply.text)] if reply.text.strip() else []
        for call in reply.calls:
            arguments = call.arguments if isinstance(call.arguments, dict) else {"arguments": call.arguments}
            passages += [TitledText(f"{call.name}: {name}", _text(value)) for name, value in arguments.items()]
    except _UNREADABLE:
        passages = []
    return tuple(passages) or (TitledText("as received", completion),)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
