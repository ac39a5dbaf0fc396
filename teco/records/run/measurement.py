"""What an agent is told about one version of its code. The MCP server returns it, so fields are never renamed."""

from dataclasses import dataclass, field
from typing import Literal

from teco.records.calls import Scalar
from teco.records.profile import Finding
from teco.records.run.strategy import Config
from teco.records.timing import Timing
from teco.records.work import Resources, TorchOp

CompiledForm = Literal["ttgir", "ptx"]


@dataclass(frozen=True)
class LaunchMeasurement:
    """The launches of one binary on one grid. The time, the bytes and the limit are for one of them."""

    kernel: str
    count: int
    grid: tuple[int, int, int]
    constants: dict[str, Scalar]
    resources: Resources
    occupancy: float  # the share of an SM's warp slots that it can fill
    occupancy_limit: str
    waves: float
    requested_bytes: float  # as the source asks for them, with every repeat
    # These come from the cost model even on a real GPU, which times only the whole call.
    estimated_ms: float
    estimated_dram_bytes: float
    estimated_limit: str
    estimated_shares: dict[str, float] = field(default_factory=dict)  # of its time, that its largest costs take alone


@dataclass(frozen=True)
class CaseMeasurement:
    """One case, with the config that is fastest on it. Without a time, `fault` says why."""

    case: int
    ms: float | None = None
    speedup: float | None = None  # over the original
    change: float | None = None  # the speedup over the previous version, or else over the parent
    best_elsewhere: float = 1.0  # the speedup of the run's best other candidate, or of the original
    roofline_share: float = 0.0
    config: Config | None = None
    launches: tuple[LaunchMeasurement, ...] = ()  # the longest first
    torch_ops: tuple[TorchOp, ...] = ()
    fault: str | None = None


@dataclass(frozen=True)
class TrialMeasurement:
    config: Config
    speedups: tuple[float | None, ...]  # by case; None where it did not run
    fault: str = ""  # on the first such case
    spill_bytes: int = 0  # for each thread, in the launch that spills most


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    cases: tuple[CaseMeasurement, ...]
    trials: tuple[TrialMeasurement, ...] = ()
    findings: tuple[Finding, ...] = ()
    score: float = 0.0  # ranks the versions of one strategy, on the cases that it should win
    at_roofline: bool = False  # on those cases, so that no further gain could be claimed
    hints: tuple[Config, ...] = ()  # that the tuner began with
