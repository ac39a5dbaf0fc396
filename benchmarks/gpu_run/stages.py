"""The stages. Each puts its results in the report as they come, and returns what it could not do."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from benchmarks.gpu_run.kernels import ROOT, Kernel
from benchmarks.gpu_run.outcomes import LOG_VARIABLE, read_outcomes
from benchmarks.gpu_run.record import Rival, RivalJob
from benchmarks.gpu_run.run import Ended, Run
from teco.records import codec
from teco.records.results import OptimizeResult, ProfileResult
from teco.tools.ncu.report import export_csv

CORES = len(os.sched_getaffinity(0))
# They take turns on the GPU, so more at once would only leave more of them half done when the time is up.
_RUNS_AT_ONCE = 3
_TEST_PROCESSES = 8


def estimates(run: Run, deadline: float) -> list[str]:
    """Also fills Triton's cache, so that the GPU need not wait for the compiler."""
    return _for_each_kernel(run, CORES, lambda kernel: _rivals(run, "estimates", [kernel], deadline))


def autotune(run: Run, deadline: float) -> list[str]:
    return _for_each_kernel(run, CORES, lambda kernel: _rivals(run, "autotune", [kernel], deadline))


def torch_compile(run: Run, deadline: float) -> list[str]:
    """In one process, as Inductor is slow to start."""
    return _rivals(run, "torch_compile", run.kernels, deadline)


def profile(run: Run, deadline: float) -> list[str]:
    folder = run.new_folder()
    ended = _teco(run, "profile", run.kernels[0], folder, deadline, "--keep-reports", folder)
    if ended.status == 0:
        with run.updating() as report:
            report.profile = codec.loads(ProfileResult, ended.output)
    problems = [ended.problem()] * (ended.status != 0)
    if not run.device.real:
        return problems
    # The raw files matter most when TECO cannot read them.
    if raw := next(folder.rglob("*.ncu-rep"), None):
        (run.out / "ncu.csv").write_bytes(export_csv(Path(shutil.copy(raw, run.out / "ncu.ncu-rep"))))
    notes = [note for note in run.report.profile.notes if "ncu" in note] if run.report.profile else []
    return [*problems, *notes, *["ncu left no report"] * (raw is None)]


def tests(run: Run, deadline: float, selection: Sequence[object] = ("-m", "gpu")) -> list[str]:
    log = run.new_folder() / "outcomes.jsonl"
    log.touch()
    options = [
        *("-p", "benchmarks.gpu_run.outcomes", "-p", "no:cacheprovider"),
        *("-n", min(CORES // 2, _TEST_PROCESSES), "--dist", "worksteal"),
        "--continue-on-collection-errors",  # other tests import packages that this machine may lack
        "--tb=short",
    ]
    ended = run.python(["-m", "pytest", *selection, *options], ROOT, deadline, **{LOG_VARIABLE: str(log)})
    with run.updating() as report:
        report.tests = outcomes = read_outcomes(log)
    problems = [f"{count} {outcome}" for outcome, count in outcomes.counts.items() if outcome != "passed"]
    return problems or [ended.problem()] * (ended.status != 0)


def optimize(run: Run, deadline: float) -> list[str]:
    """Without ncu and compute-sanitizer, whose starts alone would take most of the time. Other stages run both."""
    runs, stand_ins = run.new_folder(), run.new_folder()
    (stand_ins / "compute-sanitizer").symlink_to(shutil.which("false") or "/bin/false")
    without = dict(TECO_NCU=os.devnull, PATH=os.pathsep.join([str(stand_ins), *os.get_exec_path()]))

    def optimize_one(kernel: Kernel) -> list[str]:
        folder = run.new_folder()
        search = ("--iterations", 1, "--beam", 2, "--trials", run.trials, "--no-recall")
        places = ("--out", runs / kernel.name, "--knowledge", folder)
        ended = _teco(run, "optimize", kernel, folder, deadline, *search, *places, **without)
        if ended.status != 0:
            return [f"{kernel.name}: {ended.problem()}"]
        with run.updating() as report:
            report.kernels[kernel.name].teco = codec.loads(OptimizeResult, ended.output)
        return []

    problems = _for_each_kernel(run, min(CORES, _RUNS_AT_ONCE), optimize_one)
    shutil.make_archive(str(run.out / "runs"), "gztar", runs)  # a stopped run's journal has its trials too
    return problems


def _teco(
    run: Run, command: str, kernel: Kernel, folder: Path, deadline: float, *options: object, **variables: str
) -> Ended:
    gpu = () if run.device.real else ("--gpu", run.device.gpu)
    places = (kernel.file(run.folder), "--spec", kernel.spec)
    return run.python(["-m", "teco", command, *places, *gpu, *options, "--json"], folder, deadline, **variables)


def _rivals(
    run: Run, field: Literal["estimates", "autotune", "torch_compile"], kernels: Sequence[Kernel], deadline: float
) -> list[str]:
    job = RivalJob(
        rival="torch_compile" if field == "torch_compile" else "autotune",
        kernels=tuple(kernel.name for kernel in kernels),
        folder=str(run.folder),
        device=dataclasses.replace(run.device, real=False) if field == "estimates" else run.device,
        gpu_id=run.report.environment.gpu_id,
    )
    folder, problems = run.new_folder(), []
    # Inductor's pool of compilers would take longer to start than these few kernels take to compile.
    arguments, variables = ["-m", "benchmarks.gpu_run.rivals", codec.dumps(job)], {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    ended = run.python(arguments, folder, deadline, **variables)
    for name in job.kernels:
        result, error = folder / f"{name}.json", folder / f"{name}.error"
        if not result.exists():
            problems.append(f"{name}: {error.read_text() if error.exists() else ended.problem()}")
            continue
        rival = codec.loads(Rival, result.read_text())
        with run.updating() as report:
            setattr(report.kernels[name], field, rival)
        if rival.speedup() is None:
            problems.append(f"{name}: the result is {rival.error:.0%} off the original's")
    return problems


def _for_each_kernel(run: Run, at_once: int, work: Callable[[Kernel], list[str]]) -> list[str]:
    with ThreadPoolExecutor(at_once) as threads:
        return [problem for problems in threads.map(work, run.kernels) for problem in problems]
