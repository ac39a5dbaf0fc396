"""A recorded time beside the work that TECO reads from the same call."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from teco.hardware.calibration import Constants
from teco.hardware.cost import estimate_launch, estimate_torch_op
from teco.hardware.gpus import Gpu
from teco.records import codec
from teco.records.kernel import Location
from teco.records.profile import CaseProfile, Launch
from teco.records.text import one_line
from teco.records.work import KernelWork, Resources, TorchOp

Half = Literal["train", "test"]


@dataclass(frozen=True)
class Point:
    group: str  # the kernel, or the matmul problem
    label: str  # the size, or the config
    recorded_ms: float
    launches: tuple[tuple[Resources, KernelWork], ...] = ()
    torch_ops: tuple[TorchOp, ...] = ()
    io_bytes: int = 0
    failure: str = ""  # why it could not be traced or timed

    @property
    def profile(self) -> CaseProfile:
        """With as much as the roofline reads."""
        launches = (Launch(Location("", 0), (), (1, 1, 1), {}, {}, {}, used, "", work) for used, work in self.launches)
        return CaseProfile("", None, None, tuple(launches), self.torch_ops, self.io_bytes)


def point_of(name: str, recorded_ms: float, profile: CaseProfile) -> Point:
    launches = tuple((launch.resources, launch.work) for launch in profile.launches)
    failure = one_line(str(profile.fault)) if profile.fault else ""
    return Point(name, profile.case, recorded_ms, launches, profile.torch_ops, profile.io_bytes, failure)


def estimate_ms(gpu: Gpu, point: Point, constants: Constants) -> float:
    launches = sum(estimate_launch(gpu, resources, work, constants).ms for resources, work in point.launches)
    return constants.call_us / 1e3 + launches + sum(estimate_torch_op(gpu, op, constants) for op in point.torch_ops)


def cached(path: Path, trace: Callable[[], list[Point]]) -> list[Point]:
    """Tracing takes minutes and a fit needs it often. Empty the cache after changing the analysis."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(codec.dumps(trace()))
    return list(codec.loads_any(tuple[Point, ...], path.read_bytes()))
