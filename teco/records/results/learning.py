"""What the learning commands return. `--json` prints these records, so fields may be added but never renamed."""

from dataclasses import dataclass, field
from typing import Literal

from teco.records.run.model_calls import Usage
from teco.records.timing import Timing


@dataclass(frozen=True)
class ClaimChange:
    """What happened to one lesson or hypothesis."""

    path: str  # relative to the store
    change: Literal["added", "new_evidence", "merged", "contradicted", "reinstated"]
    text: str


@dataclass(frozen=True)
class ReflectResult:
    runs: int
    changes: tuple[ClaimChange, ...]
    notes: tuple[str, ...] = ()
    model: str | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class MissingApi:
    """A name, or a function's keyword, that the installed Triton lacks."""

    name: str  # "tl.foo", "tl.dot(trans_b=)"
    near: tuple[str, ...] = ()
    source: str = ""  # the first place that uses it

    def __str__(self) -> str:
        return self.name + (f" (nearest: {', '.join(self.near)})" if self.near else "")


@dataclass(frozen=True)
class LearnResult:
    triton_version: str
    documents: int
    passages: int
    changes: tuple[ClaimChange, ...]
    already_known: int  # hypotheses that the store had
    missing_api: tuple[MissingApi, ...]
    notes: tuple[str, ...] = ()
    model: str | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class ComparedCase:
    case: str
    control_ms: float
    treatment_ms: float
    effect: Literal["faster", "slower", "no_gain", "unclear"]  # only a measurement can show that there is no gain
    speedup_interval: tuple[float, float] | None = None  # only a real GPU gives one

    @property
    def speedup(self) -> float:
        return self.control_ms / self.treatment_ms


@dataclass(frozen=True)
class ExperimentResult:
    run_id: str
    hypothesis: str  # its path in the store
    text: str
    verdict: Literal["supported", "refuted", "undecided"]
    reason: str
    timing: Timing
    file: str
    gpu: str
    factor: str
    diff: str  # from the control to the treatment
    cases: tuple[ComparedCase, ...]  # those on which both were timed
    estimate_error: str | None = None
    notes: tuple[str, ...] = ()
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
