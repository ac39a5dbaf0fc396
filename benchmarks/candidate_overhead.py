"""What a candidate costs on the virtual GPU beyond its own compile and run, beside a fresh process for each.

The candidates are copies of a small kernel whose binary is cached and whose calls are tiny, so compiling and
running them takes next to nothing. All the time that is left counts as overhead, loading and running included.
"""

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import WorkerPool
from teco.records.jobs.probe import Inputs, Pairing, Probe
from teco.records.jobs.protocol import ProfileJob, Subject
from tests.small_kernel import kernel_file


def median_seconds(action: Callable[[str], object], source: str, repeats: int) -> float:
    spans = []
    for number in range(repeats):
        began = time.perf_counter()
        action(f"{source}# candidate {number}\n")
        spans.append(time.perf_counter() - began)
    return statistics.median(spans)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, WorkerPool() as pool:
        file = kernel_file(Path(folder), ("1 << 20", "64"))
        with open_evaluator(EvaluatorSetup(file), pool=pool) as evaluator:
            harness, source, case = evaluator.harness, evaluator.workload.source, evaluator.workload.cases[0].case
            probe = Probe(Inputs(case))
            expected = harness.observe(None, [probe])[0].effects[0]

            def forked(candidate: str) -> None:
                assert evaluator.profile([candidate])[0][0].time
                actual = harness.observe(candidate, [probe])[0].effects[0]
                assert harness.compare([Pairing(expected, actual)])[0].identical

            def fresh(candidate: str) -> None:
                job = ProfileJob(harness.subject(candidate, real=False), (case,), "forward")
                assert pool.run_wrapped(job, [], seconds=120)[0].replies[0].time

            def job_seconds(subject: Subject) -> float:
                return median_seconds(lambda _: pool.run(ProfileJob(subject, (case,), "forward")), "", 1)

            confined = harness.subject(source, real=False)
            free = dataclasses.replace(confined, confinement=None)
            added = statistics.median(job_seconds(confined) - job_seconds(free) for _ in range(100))
            rows = {
                "a tuning trial: one fork": median_seconds(lambda text: evaluator.profile([text]), source, 30),
                "timed, run once and compared: three forks": median_seconds(forked, source + "#\n", 30),
                "timed, and every quick check": median_seconds(evaluator.verify, source + "##\n", 30),
                "only timed, in a fresh process": median_seconds(fresh, source, 5),
            }
    for label, seconds in rows.items():
        print(f"{seconds:6.2f} s  {label}")
    print(f"{added * 1e3:5.0f} ms  of each job is confinement")


if __name__ == "__main__":
    main()
