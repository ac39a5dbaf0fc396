"""Times a frozen module beside the original, in a new process and on new values.

The search's own times cannot confirm it: the best of many noisy timings looks faster than it is.
"""

import secrets
from dataclasses import dataclass

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.harness import replies_of
from teco.evaluation.timing.statistics import BLOCKS, SMALLEST_GAIN, Gain, assess_gain
from teco.records.errors import TecoError
from teco.records.jobs.protocol import Code, PairedTimes, PairedTimingJob
from teco.records.profile import CaseProfile
from teco.records.verdict import Fault
from teco.records.workload import Case

_ATTEMPTS = 2  # a crash may come from another process on the GPU
_HOST_NOISE = 1.05
_SLOWEST_LAUNCH_MS = 0.1  # on the host


@dataclass(frozen=True)
class Confirmation:
    gain: Gain
    host_us: tuple[float, float] | None  # per call of the original and of the module
    is_capturable: bool = True

    @property
    def _host_ms(self) -> tuple[float, float]:
        old, new = self.host_us or (0.0, 0.0)
        return old / 1e3, new / 1e3

    @property
    def is_host_bound(self) -> bool:
        """Unknown for a call that waits for the GPU, whose host time is always the longer."""
        return bool(self.is_capturable and self.host_us and self.host_us[1] > self.gain.candidate_ms * 1e3)

    @property
    def is_taken_back(self) -> bool:
        """Whether added host time undoes the gain in eager use, where the slower of host and GPU sets the pace."""
        old_host, new_host = self._host_ms
        eager_gain = max(old_host, self.gain.original_ms) / max(new_host, self.gain.candidate_ms)
        return new_host > old_host * _HOST_NOISE and eager_gain <= SMALLEST_GAIN

    def is_slower_in_eager_use_than(self, rival_ms: float) -> bool:
        """Than a rival with this time on the GPU, and the original's on the host."""
        old_host, new_host = self._host_ms
        return self.is_capturable and new_host > max(old_host * _HOST_NOISE, rival_ms * SMALLEST_GAIN)


def host_steps(profile: CaseProfile) -> int:
    return len(profile.launches) + len(profile.torch_ops)


def may_be_taken_back(original: CaseProfile, candidate: CaseProfile) -> bool:
    """Whether it adds launches or torch operators to a call so short that the host could then set the pace."""
    before, after = host_steps(original), host_steps(candidate)
    return after > before and original.time is not None and original.time.ms < after * _SLOWEST_LAUNCH_MS


def confirm_gains(evaluator: Evaluator, module: str) -> list[Confirmation]:
    """One per timed case. Raises if any cannot be timed."""
    confirmations = []
    for item in evaluator.workload.cases:
        if isinstance(found := confirm_gain(evaluator, module, item.case), Fault):
            raise TecoError(f"timing the emitted module failed: {found}")
        confirmations.append(found)
    return confirmations


def confirm_gain(evaluator: Evaluator, module: str, case: Case) -> Confirmation | Fault:
    """Each case has its own process: an autotuner may keep one case's choice for the next."""
    harness, workload = evaluator.harness, evaluator.workload
    real = harness.device.real
    job = PairedTimingJob(
        original=harness.subject(None, real=real),
        candidate=Code(workload.file, module),
        cases=(case,),
        mode=workload.mode,
        seed=secrets.randbits(30) + 1,
        blocks=BLOCKS if real else 1,  # estimates do not vary
        confinement=harness.policy.for_candidate(),
    )
    for _ in range(_ATTEMPTS):
        outcome = harness.run(job, real=real, patience=10)
        if times := replies_of(outcome, PairedTimes):
            if times[0].breaks_capture:
                return Fault("host_sync", f"unlike the original, {times[0].breaks_capture}")
            return Confirmation(assess_gain(times[0]), times[0].host_us, times[0].is_capturable)
        if outcome.fault and outcome.fault.kind == "timeout":  # it would cost as much again
            break
    return outcome.fault or Fault("crash", "the process ended without a reply")
