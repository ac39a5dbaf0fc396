"""The stored record of a run. Field names are the file format: add fields with defaults, never rename one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from teco.records.calls import Call
from teco.records.profile import Finding
from teco.records.run.strategy import TUNING_FAMILIES, Advice, Config, Provenance, Strategy, TrackRecord
from teco.records.timing import Duration, Timing, geometric_mean
from teco.records.verdict import Fault

FORMAT_VERSION = 1
RUN_ID = re.compile(r"\w[\w.+-]{0,149}")  # it becomes a file name
_LEAST_MARGIN = 1.03

Weights = dict[str, float]  # sums to 1, or is empty when nothing is known
Outcome = Literal["won", "no_gain", "failed", "unchecked"]


@dataclass(frozen=True)
class KernelCharacteristics:
    """A kernel's description as weight vectors and tags, by which similar kernels are found."""

    operation: Weights = field(default_factory=dict)
    bottleneck: Weights = field(default_factory=dict)
    access: Weights = field(default_factory=dict)
    dtype: Weights = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    structure: tuple[str, ...] = ()  # keys of structure.TRAITS

    def __post_init__(self) -> None:
        vectors = (self.operation, self.bottleneck, self.access, self.dtype)
        if not all(0 <= weight <= 1 for vector in vectors for weight in vector.values()):
            raise ValueError("weights must be from 0 to 1")


@dataclass(frozen=True)
class Shape:
    """The sizes, strides and dtypes of a call's arguments."""

    sizes: dict[str, int]  # Call.sizes()
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by tensor argument
    dtypes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, call: Call) -> "Shape":
        tensors = call.tensors()
        return cls(
            call.sizes(),
            {path: tensor.strides for path, tensor in tensors.items()},
            {path: tensor.dtype for path, tensor in tensors.items()},
        )


@dataclass(frozen=True)
class CaseResult:
    label: str
    shape: Shape
    baseline: Duration
    final: Duration  # the baseline again where nothing won
    weight: float = 1.0


@dataclass(frozen=True)
class StoredTrial:
    config: Config
    times: tuple[Duration | None, ...]  # by case; None where it failed, and empty if it is wrong anywhere
    traits: tuple[tuple[float, ...], ...] = ()  # ConfigTraits by case; empty for a case that it was not tried on


@dataclass(frozen=True)
class Mistake:
    """A fault that a candidate had during an attempt, whether or not it was then repaired."""

    fault: Fault
    repaired: bool = False


@dataclass(frozen=True)
class Attempt:
    """One strategy that was tried. It `won` if it was verified and beat its own tuned parent on some case."""

    strategy: Strategy
    outcome: Outcome
    speedups: tuple[float | None, ...] = ()  # by case, over the baseline; None where it was not timed
    mistakes: tuple[Mistake, ...] = ()
    trials: tuple[StoredTrial, ...] = ()
    gains: tuple[float | None, ...] = ()  # by case, over its own tuned parent
    start: StoredTrial | None = None  # its code as it was written, if that was tuned

    @property
    def speedup(self) -> float | None:
        """The geometric mean over the cases that were timed."""
        return _mean(self.speedups)

    @property
    def gain(self) -> float | None:
        """The part of the speedup that this step earned."""
        return _mean(self.gains or self.speedups)


def _mean(ratios: Sequence[float | None]) -> float | None:
    timed = [ratio for ratio in ratios if ratio is not None]
    return geometric_mean(timed) if timed else None


@dataclass(frozen=True, kw_only=True)
class WorkedExample:
    """One change to a kernel, with what called for it and what it earned. One that has not `won` is a dead end."""

    node: str  # its id in the run's journal
    strategy: Strategy  # named for what the code does
    won: bool
    parent: str  # what it changed and is compared with, in words: "the tuned original"
    symptoms: tuple[Finding, ...] = ()  # the parent's findings that its family addresses
    structure: tuple[str, ...] = ()  # of the parent
    effects: tuple[str, ...] = ()  # on the launches, in words
    diff: str = ""  # the essential lines; empty if only numbers changed
    gains: tuple[float | None, ...] = ()  # by case, over the parent
    configs: tuple[Config, ...] = ()  # by case, the config that gave that gain
    why: str = ""  # for a dead end

    @property
    def best_gain(self) -> float:
        return max(filter(None, self.gains), default=1.0)


@dataclass(frozen=True)
class Winner:
    """A verified variant that the emitted module uses."""

    strategy: Strategy
    source: str  # a whole kernel file
    config: Config = field(default_factory=dict)
    cases: tuple[int, ...] = ()  # indices of the cases that it serves
    provenance: Provenance | None = None  # None in older records, where it is that of the run


@dataclass(frozen=True)
class AdviceUse:
    path: str  # relative to the store
    outcome: Literal["helped", "did_not_help", "unused"]


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float | None = None  # None when the model's price is unknown


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One run as the store keeps it, in runs/RUN_ID.json."""

    run_id: str
    time: str = field(default_factory=now)  # ISO 8601
    kind: Literal["optimize", "experiment"] = "optimize"
    status: Literal["finished", "interrupted"] = "finished"
    journal: str = ""  # where the run's journal is
    file: str
    target: str
    fingerprint: str
    gpu: str  # Gpu.name
    triton_version: str
    timing: Timing
    model: str | None = None
    characteristics: KernelCharacteristics
    cases: tuple[CaseResult, ...]
    attempts: tuple[Attempt, ...] = ()
    winners: tuple[Winner, ...] = ()
    advice: tuple[AdviceUse, ...] = ()  # see assess_advice
    cost: Cost = Cost()
    examples: tuple[WorkedExample, ...] = ()
    margin: float = 1.0  # a gain of at most this is noise
    guesses: tuple[str, ...] = ()  # that the original's estimate rests on

    def __post_init__(self) -> None:
        if not RUN_ID.fullmatch(self.run_id) or self.run_id == "latest":
            raise ValueError(f"{self.run_id!r} cannot be a run id")
        datetime.fromisoformat(self.time)
        rows = [trial.times for attempt in self.attempts for trial in (attempt.start, *attempt.trials) if trial]
        times = [time for row in rows for time in row if time]
        times += [time for case in self.cases for time in (case.baseline, case.final)]
        if any(time.timing != self.timing for time in times):
            raise ValueError(f"every time of this run must be {self.timing}")
        speedups = [row for attempt in self.attempts for row in (attempt.speedups, attempt.gains)]
        speedups += [example.gains for example in self.examples]
        configs = [example.configs for example in self.examples]
        if any(len(row) not in (0, len(self.cases)) for row in (*rows, *speedups, *configs)):
            raise ValueError(f"times and speedups must have one entry for each of {len(self.cases)} cases")
        numbers = [time.ms for time in times] + [each for row in speedups for each in row if each is not None]
        if not all(0 < number < math.inf for number in numbers):
            raise ValueError("times and speedups must be positive and finite")

    @property
    def has_result(self) -> bool:
        """False for the placeholder, with no cost, that is stored when a run starts. True after Ctrl-C."""
        return self.status == "finished" or self.cost.seconds > 0

    @property
    def counted(self) -> tuple[Attempt, ...]:
        """The attempts that count for or against their technique. A win counts only if something was emitted."""
        emitted = bool(self.winners) or any(case.final.ms < case.baseline.ms for case in self.cases)
        outcomes = ("failed",) if self.guesses else ("failed", "no_gain", *["won"] * emitted)
        return tuple(self._credited(attempt) for attempt in self.attempts if attempt.outcome in outcomes)

    def _credited(self, attempt: Attempt) -> Attempt:
        """An older record has only speedups over the original, of which the run's tuning earned its part."""
        tuned = [each.speedups for each in self.attempts if each.strategy.family in TUNING_FAMILIES and each.speedups]
        if attempt.gains or not (attempt.speedups and tuned) or attempt.strategy.family in TUNING_FAMILIES:
            return attempt
        columns = zip(attempt.speedups, *tuned, strict=True)
        gains = tuple(own and own / max([1.0, *filter(None, others)]) for own, *others in columns)
        won = attempt.outcome == "won" and any((gain or 0.0) > _LEAST_MARGIN for gain in gains)
        return replace(attempt, gains=gains, outcome="won" if won else "no_gain")

    @property
    def speedup(self) -> float:
        return geometric_mean([case.baseline / case.final for case in self.cases], [case.weight for case in self.cases])


@dataclass(frozen=True)
class Recall:
    """What the store gives a new run: advice, configs to try first, and earlier winners."""

    advice: tuple[Advice, ...] = ()
    configs: tuple[Config, ...] = ()  # best first
    winners: tuple[Winner, ...] = ()  # of this very kernel; to be verified again, never trusted
    track_records: tuple[TrackRecord, ...] = ()
    has_examples: bool = False  # of any kernel
    correction: tuple[float, ...] = ()  # of the tuner's prior: see retrieval/correction.py


def assess_advice(offered: Sequence[Advice], attempts: Sequence[Attempt]) -> tuple[AdviceUse, ...]:
    """Advice was used if a strategy cites it or is of its family, and helped if such a strategy won."""

    def assess(advice: Advice) -> AdviceUse:
        outcomes = {
            attempt.outcome
            for attempt in attempts
            if advice.path in attempt.strategy.advice or advice.family == attempt.strategy.family
        }
        if "won" in outcomes:
            return AdviceUse(advice.path, "helped")
        return AdviceUse(advice.path, "did_not_help" if outcomes - {"unchecked"} else "unused")

    return tuple(map(assess, offered))
