"""What the run writes. Each time says whether it is measured, and each speedup divides two times of one kind."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.cost_model.points import Point
from teco.records.jobs.protocol import DeviceChoice, Environment
from teco.records.results import DoctorResult, OptimizeResult, ProfileResult
from teco.records.timing import Timing, geometric_mean
from teco.records.work import KernelWork, Resources

# A rival whose result is further than this from the original's, in relative norm, has no speedup.
MOST_ERROR = 0.01
ORIGINAL, MODULE = "original", "module"


@dataclass
class Stage:
    status: Literal["waiting", "running", "done", "incomplete", "skipped"] = "waiting"
    seconds: float = 0.0
    notes: tuple[str, ...] = ()  # what failed, ran out of time or was left out


@dataclass(frozen=True)
class RivalJob:
    rival: Literal["autotune", "torch_compile"]
    kernels: tuple[str, ...]
    folder: str
    device: DeviceChoice
    gpu_id: str


@dataclass(frozen=True)
class Rival:
    """Another way to speed a kernel up, timed in one process with the original."""

    timing: Timing
    original_ms: float
    ms: float
    error: float | None  # None on the virtual GPU, which computes no values at this size
    config: str = ""  # the autotuner's choice
    config_ms: dict[str, float] = field(default_factory=dict)  # of the kernel alone, for each config that fits
    eager_ms: float | None = None  # of what torch.compile was given
    config_work: dict[str, tuple[Resources, KernelWork]] = field(default_factory=dict)  # what the cost model reads

    def speedup(self) -> float | None:
        return self.original_ms / self.ms if (self.error or 0.0) <= MOST_ERROR else None


@dataclass
class KernelResult:
    estimates: Rival | None = None  # the autotuner's grid on the virtual GPU
    autotune: Rival | None = None
    torch_compile: Rival | None = None
    teco: OptimizeResult | None = None
    attempts: int = 0  # of TECO

    def speedups(self) -> dict[str, float]:
        found = {
            "teco": self.teco and self.teco.speedup,
            "autotune": self.autotune and self.autotune.speedup(),
            "torch_compile": self.torch_compile and self.torch_compile.speedup(),
        }
        return {name: speedup for name, speedup in found.items() if speedup}


@dataclass(frozen=True)
class Tests:
    counts: dict[str, int]  # by outcome
    failures: dict[str, str]
    not_run: tuple[str, ...]
    passed: tuple[str, ...] = ()


@dataclass(frozen=True)
class EstimateError:
    """The cost model against the GPU, over every config of every grid."""

    configs: int
    median_factor: float  # of the larger time over the smaller
    within_2x: float
    choice_regret: float  # geometric mean of the measured time of the estimated best, over the measured best


@dataclass(frozen=True)
class Summary:
    timing: Timing
    speedups: dict[str, dict[str, float]]  # by kernel and contender
    compared: tuple[str, ...]  # the kernels on which every contender that ran at all has a result
    geometric_means: dict[str, float]  # over those
    estimate_error: EstimateError | None


@dataclass
class Report:
    timing: Timing
    gpu: str
    environment: Environment
    kernels_from: Literal["TritonBench", "examples"]
    stages: dict[str, Stage]
    kernels: dict[str, KernelResult]
    profile: ProfileResult | None = None
    tests: Tests | None = None
    summary: Summary | None = None
    doctor: DoctorResult | None = None
    examples: dict[str, OptimizeResult] = field(default_factory=dict)  # by stage


@dataclass(frozen=True)
class TimedProgram:
    """A program of an estimated run, as a real GPU timed it."""

    kernel: str
    program: str  # ORIGINAL, MODULE, or a candidate's node and number
    points: tuple[Point, ...]  # by case
    estimated_speedup: float | None = None  # of the run, for a module and the original beside it


def measured_speedup(original: TimedProgram, module: TimedProgram) -> float | None:
    """None if either fails on any case."""
    pairs = list(zip(original.points, module.points, strict=True))
    if any(point.failure for pair in pairs for point in pair):
        return None
    return geometric_mean([before.recorded_ms / after.recorded_ms for before, after in pairs])


def summarise(timing: Timing, kernels: dict[str, KernelResult]) -> Summary:
    speedups = {name: result.speedups() for name, result in kernels.items()}
    contenders = sorted({contender for found in speedups.values() for contender in found})
    compared = tuple(name for name, found in speedups.items() if found and len(found) == len(contenders))
    means = {each: geometric_mean([speedups[name][each] for name in compared]) for each in contenders if compared}
    return Summary(timing, speedups, compared, means, _estimate_error(list(kernels.values())))


def _estimate_error(results: list[KernelResult]) -> EstimateError | None:
    factors, regrets = [], []
    for result in results:
        if not result.estimates or not result.autotune or result.autotune.timing != "measured":
            continue
        estimated, measured = result.estimates.config_ms, result.autotune.config_ms
        if configs := [config for config in estimated if config in measured]:
            factors += [max(estimated[each] / measured[each], measured[each] / estimated[each]) for each in configs]
            regrets.append(measured[min(configs, key=estimated.__getitem__)] / min(measured.values()))
    if not factors:
        return None
    within = sum(factor <= 2 for factor in factors) / len(factors)
    return EstimateError(len(factors), statistics.median(factors), within, geometric_mean(regrets))
