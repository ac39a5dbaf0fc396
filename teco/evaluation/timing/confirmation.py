"""Times a frozen module beside the original, in a new process and on new values.

The search's own times cannot confirm it: the best of many noisy timings looks faster than it is.
"""

import secrets
from dataclasses import dataclass

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.harness import replies_of
from teco.evaluation.timing.statistics import BLOCKS, Gain, assess_gain
from teco.records.errors import TecoError
from teco.records.jobs.protocol import Code, PairedTimes, PairedTimingJob
from teco.records.workload import Case


@dataclass(frozen=True)
class Confirmation:
    gain: Gain
    host_us: tuple[float, float] | None  # per call of the original and of the module


def confirm_gains(evaluator: Evaluator, module: str) -> list[Confirmation]:
    """One per timed case, each in its own process: an autotuner may keep one case's choice for the next."""
    return [_confirm(evaluator, module, item.case) for item in evaluator.workload.cases]


def _confirm(evaluator: Evaluator, module: str, case: Case) -> Confirmation:
    harness, workload = evaluator.harness, evaluator.workload
    real = harness.device.real
    job = PairedTimingJob(
        original=harness.subject(None, real=real),
        candidate=Code(workload.file, module),
        cases=(case,),
        mode=workload.mode,
        seed=secrets.randbits(30) + 1,
        blocks=BLOCKS if real else 1,  # estimates do not vary
    )
    outcome = harness.run(job, real=real, patience=10)
    if not (times := replies_of(outcome, PairedTimes)):
        raise TecoError(f"timing the emitted module failed: {outcome.fault or 'no reply'}")
    return Confirmation(assess_gain(times[0]), times[0].host_us)
