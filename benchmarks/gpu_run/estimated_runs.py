"""Times on a real GPU what estimated runs chose, to show whether their gains hold and to score the cost model.

python -m benchmarks.gpu_run.estimated_runs FILE.jsonl RUNS... [--dry-run]

RUNS are folders of runs that `benchmarks.builtin_gains` wrote. Each emitted module is timed on all its cases, and so is
its original. Any time that is left goes to the other originals and to the searches' best candidates.
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.harness import Harness
from teco.evaluation.machine import Machine
from teco.evaluation.runner.deadline import Deadline, OutOfTimeError
from teco.evaluation.runner.pool import WorkerPool
from teco.records import codec
from teco.records.errors import InputError, UncheckableError
from teco.records.profile import CaseProfile
from teco.records.run.journal import JOURNAL_SUFFIX, read_journal
from teco.records.run.state import RunState
from teco.workload.discovery import read_kernel_file
from teco.workload.recorded.choosing import spread

ORIGINAL, MODULE = "original", "module"
_CASES_OF_OTHERS = 3


@dataclass(frozen=True)
class TimedProgram:
    """A line of the output."""

    kernel: str
    program: str  # ORIGINAL, MODULE, or a candidate's node and number
    profiles: tuple[CaseProfile, ...]


@dataclass(frozen=True)
class _Program:
    run: RunState
    harness: Harness
    name: str
    source: str | None = None  # of any but the original
    shows_gain: bool = False

    def timed(self) -> TimedProgram:
        workload = self.run.started.workload
        cases = workload.cases if self.shows_gain else spread(workload.cases, _CASES_OF_OTHERS)
        real = self.harness.device.real
        profiles = self.harness.profile(self.source, [item.case for item in cases], workload.mode, real=real)
        return TimedProgram(Path(workload.file).stem, self.name, tuple(profiles))


def _programs(journal: Path, machine: Machine) -> tuple[list[_Program], list[_Program]]:
    """Those that show whether the gain holds, and the others. A module serves only the GPU that it was made for."""
    run = RunState(read_journal(journal))
    started = run.started
    spec = journal.parent / started.recorded_spec if started.recorded_spec else started.settings.spec
    try:
        harness = machine.harness(read_kernel_file(Path(started.workload.file), Path(spec) if spec else None))
    except (InputError, UncheckableError) as error:
        print(f"{journal.name} is left out: {error}", file=sys.stderr)
        return [], []
    others = [
        _Program(run, harness, f"{node.id}.{number}", leader.source)
        for number, (node, leader) in enumerate(run.leaders())
        if all(leader.times) and leader.source != started.workload.source  # so none is outside its domain
    ]
    if not (run.finished and run.finished.result.speedup > 1 and started.gpu == machine.gpu.name):
        return [], [_Program(run, harness, ORIGINAL), *others]
    module = (journal.parent / Path(run.finished.result.module).name).read_text()
    return [_Program(run, harness, *each, shows_gain=True) for each in ((ORIGINAL, None), (MODULE, module))], others


def _in_turn(journals: Sequence[Path], machine: Machine) -> Iterator[_Program]:
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda journal: _programs(journal, machine), journals))
    # An autotuner holds the GPU for seconds on each case.
    found.sort(key=lambda pair: any("autotune" in each.run.started.workload.source for each in itertools.chain(*pair)))
    yield from (program for first, _ in found for program in first)
    yield from filter(None, itertools.chain(*itertools.zip_longest(*(others for _, others in found))))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run.estimated_runs", description=__doc__)
    parser.add_argument("out", type=Path, help="gets a line for each program")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--dry-run", nargs="?", const="h100-sxm5-80gb", metavar="GPU", help="only compile and estimate")
    parser.add_argument("--minutes", type=float, default=7.5)
    options = parser.parse_args()
    if not (journals := [path for runs in options.runs for path in sorted(runs.glob(f"*/run/*{JOURNAL_SUFFIX}"))]):
        parser.error("no folder holds runs of benchmarks.builtin_gains")
    with WorkerPool() as pool, options.out.open("w") as out, contextlib.suppress(OutOfTimeError):
        machine = Machine(pool.until(Deadline.after(60 * options.minutes)), options.dry_run)
        if machine.device.real == bool(options.dry_run):
            parser.error('a dry run needs CUDA_VISIBLE_DEVICES="", and any other run needs an NVIDIA GPU')
        with ThreadPoolExecutor(1 if machine.device.real else pool.width) as threads:
            for timed in threads.map(_Program.timed, _in_turn(journals, machine)):
                print(codec.dumps(timed), file=out, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
