"""The interface between the beam search and its source of strategies: a model, or the built-in rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from teco.records.profile import CaseProfile, Finding
from teco.records.run.measurement import CompiledForm, Measurement
from teco.records.run.strategy import Advice, Config, Strategy
from teco.records.timing import Timing
from teco.records.verdict import Fault, Setback, Verdict
from teco.records.workload import Workload

Check = Callable[[str], Verdict]


@runtime_checkable
class Workbench(Protocol):
    """A Check that can also time code, so that its writer sees the result of each edit."""

    def __call__(self, source: str, /) -> Verdict: ...

    def measure_start(self) -> Measurement:
        """Of the code that the strategy starts from."""
        ...

    def measure(self, source: str, previous: Measurement | None) -> Measurement:
        """Of a source that has passed, after a few trials of the tuner."""
        ...

    def compiled(self, source: str | None, kernel: str, form: CompiledForm, case: int | None, page: int) -> str:
        """A page of IR of a measured source, or of the start. Raises InputError if there is none."""
        ...


@dataclass(frozen=True)
class Brief:
    """What a Strategist is told about the GPU, the workload and the baseline before the search starts."""

    gpu: str
    gpu_description: str  # one line
    triton_version: str
    workload: Workload
    baseline: tuple[CaseProfile, ...]  # one for each of the workload's cases
    findings: tuple[Finding, ...] = ()
    advice: tuple[Advice, ...] = ()
    allow_lower_precision: bool = False
    roofline_shares: tuple[float, ...] = ()  # of the original, by case
    margin: float = 1.05  # a smaller speedup is not claimed
    features: tuple[str, ...] = ()  # what this GPU and Triton support, in sentences
    revisions: int = 0  # of a version that has passed, for speed
    unmasked_shares: tuple[float, ...] = ()  # like `roofline_shares`, if no work is needed that a mask discards

    def share_in_words(self, case: int, speedup: float) -> str:
        """Of the roofline. Whether a mask's work can be skipped is not known, so there may be two figures."""
        shares = [each[case] for each in (self.unmasked_shares, self.roofline_shares) if each]
        figures = dict.fromkeys(f"{min(1.0, share * speedup):.0%}" for share in shares)
        remark = ", depending on how much masked work can be skipped" * (len(figures) > 1)
        return f"at {' to '.join(figures) or 'an unknown share'} of the hardware's limit{remark}"


@dataclass(frozen=True)
class Branch:
    """One node of the strategy tree."""

    id: str
    parent: str | None  # None: it starts from the original
    strategy: Strategy
    source: str | None  # None: nothing was written
    speedups: tuple[float | None, ...] | None  # over the original, per case; an item is None outside its domain
    timing: Timing
    findings: tuple[Finding, ...] = ()
    fault: Fault | None = None
    can_deepen: bool = True
    dead_ends: tuple[str, ...] = ()
    last_words: str = ""


@dataclass(frozen=True)
class Decision:
    """A review's decision to prune a branch, or to deepen it with another strategy."""

    branch: str | None  # None, with "deepen": a new branch from the original
    action: Literal["prune", "deepen"]
    confidence: float  # the reviewer's belief, 0 to 1, that the branch is a dead end, or that the step wins
    strategy: Strategy | None = None  # the next step; set for "deepen" and only then
    donor: str | None = None  # a second branch, whose change is to be combined with this one's


@dataclass(frozen=True)
class CandidateDraft:
    source: str | None = None  # the best one that passed, or else the last that was checked
    verdict: Verdict | None = None  # of that source
    setbacks: tuple[Setback, ...] = ()
    cut_short: str | None = None  # the ModelError that ended its repairs or revisions
    strategy: Strategy | None = None  # what the source ended up doing, if that is not what was proposed
    hints: tuple[Config, ...] = ()  # that the tuner began with when it was measured
    dead_ends: tuple[str, ...] = ()  # the revisions that gained nothing, in the model's words
    last_words: str = ""  # the model's reason to finish or give up


class Strategist(Protocol):
    """A source of strategies and their code. It is stateless and thread-safe, and any method may raise ModelError."""

    def propose(self, brief: Brief, count: int) -> list[Strategy]:
        """At most `count` incompatible ways to speed up the original."""
        ...

    def write(
        self, brief: Brief, strategy: Strategy, parent_source: str, check: Check, donor_source: str | None = None
    ) -> CandidateDraft:
        """Applies the strategy to a whole module, and revises it for speed if `check` is a Workbench.

        `donor_source` is the source of a Decision's donor.
        """
        ...

    def repair(
        self, brief: Brief, strategy: Strategy, parent_source: str, check: Check, source: str, verdict: Verdict
    ) -> CandidateDraft:
        """Goes on from a `source` that was written earlier, and has failed since."""
        ...

    def review(self, brief: Brief, branches: Sequence[Branch], count: int) -> list[Decision]:
        """Any number of branches to prune, and at most `count` next steps."""
        ...
