"""A run's journal: one event a line, only ever appended to. Everything else about a run derives from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from teco.records import codec
from teco.records.errors import InputError
from teco.records.profile import CaseProfile, Finding
from teco.records.results import OptimizeResult
from teco.records.run.basis import VerdictBasis
from teco.records.run.model_calls import REPLY_TOKENS, TIMEOUT_S, Exchange
from teco.records.run.strategy import Advice, Config, Strategy, TrackRecord
from teco.records.timing import Duration, Timing
from teco.records.verdict import Fault, Setback, Verdict
from teco.records.work import DeviceProperties
from teco.records.workload import Workload

JOURNAL_VERSION = 1
JOURNAL_SUFFIX = ".journal.jsonl"
UNSOUND_NOTE = "the original is unsound"  # reports look for it

Times = tuple[Duration | None, ...]  # by case; None where it faulted, or outside its domain


@dataclass(frozen=True)
class RunSettings:
    spec: str | None = None
    gpu: str | None = None
    python: str | None = None
    seed: int = 0
    allow_lower_precision: bool = False
    model: str | None = None
    base_url: str | None = None
    price: str | None = None
    timeout: float = TIMEOUT_S  # seconds for one model call
    reply_tokens: int = REPLY_TOKENS
    iterations: int = 3
    beam: int = 3
    trials: int | None = None  # for each strategy; None leaves it to the device
    max_cost: float | None = None
    max_tokens: int | None = None
    max_minutes: float | None = None
    recall: bool = True
    targets: tuple[str, ...] = ()  # the entry points to optimise, this run's first; empty means all
    command: tuple[str, ...] = ()  # whose calls are the workload
    cuda_graph: bool = False
    reasoning_effort: str | None = None
    extra_body: str | None = None  # a JSON object, whose fields go into every request
    max_cost_per_file: float | None = None  # in a bench, where `max_cost` is for all files together
    revisions: int = 3  # of a model's passing version, for speed


def given_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that have a setting's name, and were given."""
    return {each.name: arguments[each.name] for each in fields(RunSettings) if arguments.get(each.name) is not None}


@dataclass(frozen=True)
class Started:
    run_id: str
    time: str
    settings: RunSettings
    workload: Workload
    gpu: str
    timing: Timing
    triton_version: str
    baseline: tuple[CaseProfile, ...]
    margin: float  # a ratio of times below this is noise
    findings: tuple[Finding, ...] = ()
    advice: tuple[Advice, ...] = ()
    hints: tuple[Config, ...] = ()
    format_version: int = JOURNAL_VERSION
    card: DeviceProperties | None = None  # the installed GPU, if the times are measured on it
    recorded_spec: str | None = None  # where the recorded workload is saved, from the journal's folder
    basis: VerdictBasis | None = None
    is_replay: bool = False
    track_records: tuple[TrackRecord, ...] = ()
    has_examples: bool = False  # the model may look for more in the store
    correction: tuple[float, ...] = ()  # of the tuner's prior


@dataclass(frozen=True)
class Resumed:
    settings: RunSettings
    basis: VerdictBasis | None = None
    afresh: bool = False  # every verdict is taken again, even on the same basis
    baseline: tuple[CaseProfile, ...] = ()  # new estimates of the original, if the cost model has changed


@dataclass(frozen=True)
class Advised:
    """The model has chosen its examples. This replaces the advice that the run started with."""

    advice: tuple[Advice, ...]


@dataclass(frozen=True)
class Step:
    """A strategy that is to be tried."""

    id: str
    strategy: Strategy
    parent: str | None = None
    donor: str | None = None  # a second node, whose change is to be combined with the parent's
    source: str | None = None  # given when no model has to write it
    knobs: tuple[str, ...] | None = None  # the families to tune; None means all
    trials: int | None = None  # None takes the run's
    repairs: str | None = None  # the node whose code failed the full checks


@dataclass(frozen=True)
class Planned:
    iteration: int
    steps: tuple[Step, ...]
    pruned: tuple[str, ...] = ()
    model_planned: bool | None = None  # False leaves its part of the iteration for --resume; None: it has no part


@dataclass(frozen=True)
class PassedOver:
    """A step that was proposed, and is not tried in its round."""

    strategy: Strategy
    parent: str | None
    reason: str
    by_experience: Literal["no", "later", "skipped"] = "no"  # a skipped one is not offered again


@dataclass(frozen=True)
class Written:
    node: str
    source: str | None
    verdict: Verdict | None
    setbacks: tuple[Setback, ...] = ()
    cut_short: bool = False  # the model could not be asked to go on, so --resume writes it again
    strategy: Strategy | None = None  # what the code ended up doing, if that is not what was proposed
    hints: tuple[Config, ...] = ()  # that the tuner tries first: the best of the version before
    dead_ends: tuple[str, ...] = ()  # the revisions that gained nothing, in the model's words
    last_words: str = ""  # the model's reason to finish or give up


@dataclass(frozen=True)
class Tried:
    node: str
    config: Config
    times: Times
    fault: str = ""  # why its first case without a time has none
    spill_bytes: int = 0


@dataclass(frozen=True)
class Leader:
    """A verified configuration of a node that is its best on some case."""

    source: str
    config: Config
    times: Times


@dataclass(frozen=True)
class Tuned:
    node: str
    leaders: tuple[Leader, ...]  # best overall first
    findings: tuple[Finding, ...] = ()
    complete: bool = True
    faults: tuple[Fault, ...] = ()  # of configs that were fastest, but failed the checks


@dataclass(frozen=True)
class Rejected:
    """A leader failed the checks that come before emitting."""

    node: str
    config: Config
    faults: tuple[Fault, ...]
    passed_before: bool = False  # on another basis
    unreached: str = ""  # what left it unchecked, if it has no fault

    @classmethod
    def for_verdict(cls, node: str, config: Config, verdict: Verdict, *, passed_before: bool = False) -> "Rejected":
        return cls(node, config, verdict.faults, passed_before, verdict.unreached)

    @property
    def verdict(self) -> Verdict:
        return Verdict("fail", self.faults, unreached=self.unreached)

    @property
    def problem(self) -> str:
        return self.verdict.problem


@dataclass(frozen=True)
class Retimed:
    """New times for a leader, which replace the earlier ones. A case is None if its speedup did not reproduce."""

    node: str
    config: Config
    times: Times


@dataclass(frozen=True)
class Profiled:
    key: str
    profile: CaseProfile


@dataclass(frozen=True)
class Verified:
    key: str
    verdict: Verdict


@dataclass(frozen=True)
class Noted:
    text: str
    until_resumed: bool = False


@dataclass(frozen=True)
class Chosen:
    """A leader that the emitted module uses."""

    node: str
    leader: Leader
    cases: tuple[int, ...]


@dataclass(frozen=True)
class Finished:
    result: OptimizeResult
    chosen: tuple[Chosen, ...]


Event = (
    Started
    | Resumed
    | Advised
    | Planned
    | PassedOver
    | Written
    | Tried
    | Tuned
    | Rejected
    | Retimed
    | Profiled
    | Verified
    | Exchange
    | Noted
    | Finished
)


def read_journal(path: Path) -> list[Event]:
    """A journal's events. A last line without its newline was cut off by a kill, and is left out."""
    try:
        *lines, _ = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
    except OSError as error:
        raise InputError(f"cannot read the journal {path}: {(error.strerror or '').lower()}") from None
    events: list[Event] = []
    for number, line in enumerate(lines, 1):
        try:
            events.append(codec.loads_any(Event, line))
        except codec.DecodeError as error:
            raise InputError(f"{path}, line {number}, is damaged: {error}") from None
        if not isinstance(events[0], Started):
            break
        if events[0].format_version > JOURNAL_VERSION:
            raise InputError(f"{path} was written by a newer TECO; upgrade to read it")
    if not events or not isinstance(events[0], Started):
        raise InputError(f"{path} is not the journal of a run")
    return events
