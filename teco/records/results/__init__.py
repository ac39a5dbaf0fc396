"""What the commands return. `--json` prints these records, so fields may be added but never renamed."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from teco.records.codec import encode
from teco.records.profile import Finding, Launch
from teco.records.run.model_calls import Usage
from teco.records.timing import Timing
from teco.records.verdict import Fault, GuardCoverage

GRAPH_WARNING = "Times are for replays of a CUDA graph. Eager calls may gain less, or lose."


@dataclass(frozen=True)
class Explanation:
    """What TECO sees in a kernel file."""

    target: str
    workload: str  # where the calls come from
    cases: tuple[str, ...]
    launches: tuple[str, ...]  # each from the entry point to the kernel's file and line
    gradients: tuple[str, ...]
    mutated: tuple[str, ...]
    aliases: tuple[str, ...]
    tolerances: tuple[str, ...]


@dataclass(frozen=True)
class SuiteVerdict:
    """Whether a benchmark suite's own tolerance is met, on its calls as they were checked."""

    suite: str
    tolerance: str
    met: bool | None  # None: nothing was compared

    def line(self, *, real_gpu: bool) -> str:
        outcome = {True: "is met", False: "is not met", None: "was not tried"}[self.met]
        return f"{self.suite}'s own tolerance ({self.tolerance}) {outcome}" + " at reduced sizes" * (
            self.met is not None and not real_gpu
        )


@dataclass(frozen=True)
class TorchComparison:
    """Of a run that started from PyTorch code."""

    baselines: tuple[str, ...]  # that were timed: "eager", and perhaps "torch.compile". A gain is over the faster
    why_not_compiled: str | None
    launches_triton: bool  # the module does, on every timed case

    @property
    def rival(self) -> str:
        return "the faster of eager torch and torch.compile" if "torch.compile" in self.baselines else "eager torch"


@dataclass(frozen=True)
class CheckResult:
    verdict: Literal["pass", "fail", "unchecked"]
    reasons: tuple[str, ...]
    not_checked: tuple[str, ...]
    gpu: str
    real_gpu: bool
    compared_with: Literal["original", "reference"]
    faults: tuple[Fault, ...] = ()
    calls_verified: int = 0
    seen: Explanation | None = None
    notes: tuple[str, ...] = ()
    coverage: GuardCoverage | None = None
    warnings: tuple[str, ...] = ()
    has_candidate: bool = False
    suite: SuiteVerdict | None = None


@dataclass(frozen=True)
class ProfiledCase:
    case: str
    ms: float
    roofline_share: float | None = None
    bound: str = ""
    launches: tuple[Launch, ...] = ()
    torch_ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProfileResult:
    timing: Timing
    cases: tuple[ProfiledCase, ...]
    findings: tuple[Finding, ...]
    gpu: str
    estimate_error: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class OptimizedCase:
    case: str
    baseline_ms: float
    ms: float
    strategy: str  # "original" where nothing won
    regime: str = ""
    speedup_interval: tuple[float, float] | None = None  # this and the torch reference need a real GPU
    baseline_host_us: float | None = None
    host_us: float | None = None
    torch_reference_ms: float | None = None
    host_bound: bool = False  # in eager use the GPU waits for the host, so less of the gain shows
    # For PyTorch code, whose `baseline_ms` is the lower of the first two.
    eager_ms: float | None = None
    compiled_ms: float | None = None
    triton_share: float | None = None  # of the module's time, always estimated. The rest is in torch's library calls

    def host_line(self, timing: Timing) -> str | None:
        """An estimate only counts launches, so it is shown only where it matters."""
        if self.host_us is None or self.baseline_host_us is None or not (self.host_bound or timing == "measured"):
            return None
        times = f"host time per call is {self.host_us:.0f} us, and was {self.baseline_host_us:.0f} us, {timing}"
        bound = ". It is host-bound in eager use: the gain is the GPU's, and shows in full only in a CUDA graph"
        return f"{self.case}: {times}{bound * self.host_bound}"


@dataclass(frozen=True)
class OptimizeResult:
    run_id: str
    timing: Timing
    speedup: float
    module: str
    cases: tuple[OptimizedCase, ...]
    gpu: str
    journal: str
    test: str
    patch: str | None = None
    tuning_speedup: float = 1.0  # what other numbers alone gave; rewriting gave the rest
    estimate_error: str | None = None
    stopped: str | None = None  # why the search ended early
    interrupted: bool = False
    not_checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    findings_before: tuple[Finding, ...] = ()
    findings_after: tuple[Finding, ...] = ()
    lessons: tuple[str, ...] = ()  # the store's files that this run added or changed
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    trials: int = 0
    seconds: float = 0.0
    file: str = ""
    target: str = ""
    patch_root: str | None = None  # where `git apply` takes the patch
    applied: bool = False
    entry_runs: tuple[str, ...] = ()  # with several entry points, the id of each one's run
    reason: str | None = None  # why nothing won, and what to try
    configs: str | None = None  # the JSON table, when only numbers changed
    served: tuple[str, ...] = ()  # the calls that reach each piece of new code, in words
    not_served: tuple[str, ...] = ()  # calls that keep the original, with why. What `serves` asked for comes first
    patched_tables: tuple[str, ...] = ()  # the kernel's own tables, if the patch changes these and no code
    cuda_graph: bool = False  # the times are those of graph replays
    torch: TorchComparison | None = None
    suite: SuiteVerdict | None = None
    solution: str | None = None  # the file that SOL-ExecBench and FlashInfer-Bench load

    def torch_lines(self) -> list[str]:
        """What a reader must know about a run on PyTorch code, or on a benchmark problem."""
        lines = []
        if torch := self.torch:
            lines.append(f"The baseline is {torch.rival}, {self.timing}")
            lines += [f"torch.compile was not timed, as {torch.why_not_compiled}"] * bool(torch.why_not_compiled)
        for case in (case for case in self.cases if case.eager_ms is not None):
            parts = [f"eager takes {case.eager_ms:.4g} ms"]
            parts += [f"torch.compile {case.compiled_ms:.4g} ms"] if case.compiled_ms else []
            share = case.triton_share
            parts += [] if share is None else [f"{share:.1%} of the module's time is in Triton (estimated)"]
            lines.append(f"On {case.case}: {', '.join(parts)}")
        return lines + ([self.suite.line(real_gpu=self.timing == "measured")] if self.suite else [])


@dataclass(frozen=True)
class DoctorCheck:
    name: str
    status: Literal["ok", "warning", "problem"]  # with a warning TECO still runs
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class DoctorResult:
    ok: bool
    checks: tuple[DoctorCheck, ...]


def strict_json(record: Any) -> Any:
    """JSON has no NaN or Infinity, and a kernel's argument may be one, so they become text."""
    return json.loads(json.dumps(encode(record)), parse_constant=str)
