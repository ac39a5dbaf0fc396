"""The least time that the hardware's peak rates allow for a call's necessary work."""

from dataclasses import dataclass
from typing import Literal

from teco.hardware.calibration import constants_for
from teco.hardware.gpus import Gpu
from teco.records.profile import CaseProfile

Bound = Literal["memory", "compute", "launch"]

_SHORTEST_CALL_MS = 0.004  # about what do_bench reads for a kernel that does nothing
_FLOOR_SAFETY = 2.0  # for overclocked GPUs, compression, and the analysis's own error


@dataclass(frozen=True)
class Roofline:
    ms: float  # a limit from the datasheet, neither measured nor estimated
    bound: Bound
    share: float  # the limit over the profile's time, at most 1; 0 for a profile without a time
    necessary_bytes: float
    necessary_flops: float


def roofline(gpu: Gpu, profile: CaseProfile) -> Roofline:
    """A call's least time, if each input is read once, each result written once, and every dot uses tensor cores.

    Other arithmetic is left out, since a rewrite may not need it.
    """
    works = [launch.work for launch in profile.launches]
    touched = sum(work.unique_bytes for work in works) + profile.torch_bytes
    # A gather or a mask can leave most of an input unread.
    moved = min((size for size in (profile.io_bytes, touched) if size), default=0)
    dots = [(work.tensor_flops + work.fma_dot_flops, work.dot_bits) for work in works]
    dots += [(op.flops, 16) for op in profile.torch_ops]
    times: dict[Bound, float] = {
        "memory": moved / (gpu.bandwidth_gbps * 1e6),
        "compute": sum(flops * min(bits, 16) / 16 for flops, bits in dots) / (gpu.tensor_tflops * 1e9),
        "launch": _SHORTEST_CALL_MS,
    }
    bound = max(times, key=times.__getitem__)
    share = min(1.0, times[bound] / profile.time.ms) if profile.time and profile.time.ms > 0 else 0.0
    return Roofline(times[bound], bound, share, float(moved), float(sum(flops for flops, _ in dots)))


def unmasked_share(gpu: Gpu, profile: CaseProfile) -> float:
    """The share of the roofline if no work is necessary that a mask discards.

    A causal mask spares dots, but every input is still read. A mask that keeps less may spare bytes too.
    """
    whole = roofline(gpu, profile)
    kept = _kept_share(profile)
    reading = whole.necessary_bytes / (gpu.bandwidth_gbps * 1e6) if whole.necessary_flops else 0.0
    return whole.share * max(whole.ms * kept, reading * min(1.0, 2 * kept), _SHORTEST_CALL_MS) / whole.ms


def least_estimate_ms(gpu: Gpu, profile: CaseProfile) -> float:
    """The necessary bytes at the cost model's best rate. At the datasheet's, a floor would itself look like a gain."""
    rate = gpu.bandwidth_gbps * 1e6 * min(1.0, constants_for(gpu).dram_efficiency)
    return roofline(gpu, profile).necessary_bytes / rate


def floor_ms(gpu: Gpu, profile: CaseProfile, rewritten: CaseProfile | None = None) -> float:
    """A measured time below this is impossible.

    Only bytes count, and only those that the call is known to touch and that L2 cannot have held. If it is
    `rewritten` to touch fewer, by no guess, it may leave out the share that its masks discard, as a window does.
    """
    known = _known_bytes(profile)
    if rewritten and not any(launch.work.guesses for launch in rewritten.launches):
        known = min(known, max(_known_bytes(rewritten), known * _kept_share(profile)))
    moved = min(profile.io_bytes, known + profile.torch_bytes) - gpu.l2_bytes
    return max(0.0, moved) / (gpu.bandwidth_gbps * 1e6 * _FLOOR_SAFETY)


def _known_bytes(profile: CaseProfile) -> float:
    return sum(launch.work.unique_bytes for launch in profile.launches if not launch.work.guesses)


def _kept_share(profile: CaseProfile) -> float:
    return min((launch.work.unmasked for launch in profile.launches), default=1.0)
