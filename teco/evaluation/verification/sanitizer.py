"""Runs NVIDIA's compute-sanitizer, if it is installed, to find out-of-bounds accesses in the machine code."""

import re
import shutil
from collections.abc import Sequence

from teco.evaluation.harness import Harness, replies_of
from teco.records.jobs.probe import Observation, Probe
from teco.records.jobs.protocol import ObserveJob
from teco.records.text import one_line
from teco.records.verdict import Fault

_SECONDS = 600
_INVALID_ACCESS = re.compile(r"Invalid __\w+__ (?:read|write|atomic).*(?:\n=+\s+at .*)?")


def sanitize(harness: Harness, source: str, probes: Sequence[Probe]) -> Fault | str | None:
    """A fault, or why nothing could be learned, or None if the candidate is clean."""
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        return "compute-sanitizer is not installed"
    if not probes:
        return "the original runs on no small call that compute-sanitizer could watch"
    # torch's allocator would hide an overrun inside one of its large blocks.
    wrapper = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        tool,
        "--tool=memcheck",
        "--report-api-errors=no",  # a harmless one would use up the print limit
        "--print-limit=1",
        "--show-backtrace=no",
    ]

    def run(subject: str | None) -> tuple[bool, re.Match[str] | None]:
        job = ObserveJob(harness.subject(subject, real=True), tuple(probes), _SECONDS)
        outcome, _, output = harness.with_device(lambda pool: pool.run_wrapped(job, wrapper, seconds=_SECONDS))
        ran = [seen for seen in replies_of(outcome, Observation) if seen.fault is None]
        return len(ran) == len(probes), _INVALID_ACCESS.search(output)

    finished, access = run(source)
    if access is None:
        return None if finished else "compute-sanitizer could not run it"
    if run(None)[1]:
        return "compute-sanitizer finds out-of-bounds accesses in the original too"
    return Fault("out_of_bounds", f"compute-sanitizer: {one_line(access[0].replace('=', ''))}")
