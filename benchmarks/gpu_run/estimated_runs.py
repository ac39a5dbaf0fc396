"""Times on a real GPU what estimated runs chose, to show whether their gains hold and to score the cost model.

python -m benchmarks.gpu_run.estimated_runs OUT RUNS... [--dry-run]

RUNS are folders of runs that `benchmarks.builtin_gains` wrote. Each emitted module is timed on all its cases, and so is
its original. Any time that is left goes to the other originals and to the searches' best candidates. A second call
goes on where the first stopped.
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cost_model.points import Point, point_of
from benchmarks.gpu_run.record import MODULE, ORIGINAL, TimedProgram
from benchmarks.gpu_run.run import PROGRAMS_FILE, append_program, read_programs
from teco.evaluation.harness import Harness
from teco.evaluation.machine import Machine
from teco.evaluation.runner.deadline import Deadline, OutOfTimeError
from teco.evaluation.runner.pool import WorkerPool
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.profile import CaseProfile
from teco.records.run.journal import JOURNAL_SUFFIX, read_journal
from teco.records.run.state import RunState
from teco.workload.discovery import read_kernel_file
from teco.workload.recorded.choosing import spread

_CASES_OF_OTHERS = 3


@dataclass(frozen=True)
class _Program:
    run: RunState
    harness: Harness
    name: str
    source: str | None = None  # of any but the original
    estimated_speedup: float | None = None  # of the run, if this is its module or the original beside that

    @property
    def kernel(self) -> str:
        return Path(self.run.started.workload.file).stem

    def timed(self) -> TimedProgram:
        workload = self.run.started.workload
        cases = workload.cases if self.estimated_speedup else spread(workload.cases, _CASES_OF_OTHERS)
        real = self.harness.device.real
        profiles = self.harness.profile(self.source, [item.case for item in cases], workload.mode, real=real)
        points = tuple(_timed_point(self.kernel, each) for each in profiles)
        return TimedProgram(self.kernel, self.name, points, self.estimated_speedup)


def _timed_point(kernel: str, profile: CaseProfile) -> Point:
    """With only the kind of a fault, whose message quotes the kernel's source."""
    point = point_of(kernel, profile.time.ms if profile.time else 0.0, profile)
    return replace(point, failure=profile.fault.kind) if profile.fault else point


def _programs(journal: Path, machine: Machine) -> tuple[list[_Program], list[_Program]]:
    """Those that show whether the gain holds, and the others. A module serves only the GPU that it was made for."""
    try:
        run = RunState(read_journal(journal))
        started = run.started
        spec = journal.parent / started.recorded_spec if started.recorded_spec else started.settings.spec
        harness = machine.harness(read_kernel_file(Path(started.workload.file), Path(spec) if spec else None))
    except (InputError, UncheckableError) as error:
        print(f"{journal.name} is left out: {error}", file=sys.stderr)
        return [], []
    others = [
        _Program(run, harness, f"{node.id}.{number}", leader.source)
        for number, (node, leader) in enumerate(run.leaders())
        if all(leader.times) and leader.source != started.workload.source  # so none is outside its domain
    ]
    result = run.finished and run.finished.result
    if not (result and result.speedup > 1 and started.gpu == machine.gpu.name):
        return [], [_Program(run, harness, ORIGINAL), *others]
    module = (journal.parent / Path(result.module).name).read_text()
    return [_Program(run, harness, *each, result.speedup) for each in ((ORIGINAL, None), (MODULE, module))], others


def _in_turn(journals: Sequence[Path], machine: Machine) -> Iterator[_Program]:
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda journal: _programs(journal, machine), journals))
    # An autotuner holds the GPU for seconds on each case.
    found.sort(key=lambda pair: any("autotune" in each.run.started.workload.source for each in itertools.chain(*pair)))
    yield from (program for first, _ in found for program in first)
    yield from filter(None, itertools.chain(*itertools.zip_longest(*(others for _, others in found))))


def _time_the_rest(programs: Iterable[_Program], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    done = {(each.kernel, each.program) for each in read_programs(out)}
    for program in programs:
        if (program.kernel, program.name) not in done:
            append_program(out, program.timed())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run.estimated_runs", description=__doc__)
    parser.add_argument("out", type=Path, help=f"the folder for {PROGRAMS_FILE}")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--dry-run", nargs="?", const="h100-sxm5-80gb", metavar="GPU", help="only fill Triton's cache")
    parser.add_argument("--minutes", type=float, default=7.5)
    options = parser.parse_args()
    if not (journals := [path for runs in options.runs for path in sorted(runs.glob(f"*/run/*{JOURNAL_SUFFIX}"))]):
        parser.error("no folder holds runs of benchmarks.builtin_gains")
    try:
        with WorkerPool() as pool, contextlib.suppress(OutOfTimeError):
            machine = Machine(pool.until(Deadline.after(60 * options.minutes)), options.dry_run)
            if machine.device.real == bool(options.dry_run):
                raise InputError('a dry run needs CUDA_VISIBLE_DEVICES="", and any other run needs an NVIDIA GPU')
            if options.dry_run:
                with ThreadPoolExecutor(pool.width) as threads:
                    print(len(list(threads.map(_Program.timed, _in_turn(journals, machine)))), "programs are compiled")
            else:
                _time_the_rest(_in_turn(journals, machine), options.out)
    except (TecoError, OSError) as error:
        print(f"estimated_runs: {error}", file=sys.stderr)
        return getattr(error, "exit_code", InputError.exit_code)
    return 0


if __name__ == "__main__":
    sys.exit(main())
