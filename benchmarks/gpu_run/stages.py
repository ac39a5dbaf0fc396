"""The stages. Each puts its results in the report as they come, and returns what it could not do."""

import dataclasses
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from benchmarks.gpu_run.kernels import EXAMPLES, OWN, ROOT, Kernel
from benchmarks.gpu_run.outcomes import LOG_VARIABLE, PASSED_FILE, read_outcomes
from benchmarks.gpu_run.record import Rival, RivalJob
from benchmarks.gpu_run.run import Ended, Run
from teco.records import codec
from teco.records.results import DoctorResult, OptimizeResult, ProfileResult
from teco.tools.ncu.report import export_csv

CORES = len(os.sched_getaffinity(0))
# They take turns on the GPU, so more at once would only leave more of them half done when the time is up.
_RUNS_AT_ONCE = 5
_TEST_PROCESSES = 8
_GPU_TEST = re.compile(r"mark\.gpu|\bany_gpu\b")
_NO_TESTS = 5  # pytest's exit status


def softmax(run: Run, deadline: float) -> list[str]:
    """As a user would run it: with ncu and compute-sanitizer, and on three cases, which may need a dispatcher."""
    return _example(run, "softmax", "softmax.py", deadline, as_user=True)


def backward(run: Run, deadline: float) -> list[str]:
    return _example(run, "backward", "rms_norm.py", deadline)


def cuda_graph(run: Run, deadline: float) -> list[str]:
    return _example(run, "cuda_graph", "softmax.py", deadline, "--cuda-graph")


def confinement(run: Run, deadline: float) -> list[str]:
    """`teco doctor` runs a confined kernel. Then a candidate tries to write a file outside its own folder."""
    folder = run.new_folder()
    ended = run.python(["-m", "teco", "doctor", "--knowledge", folder, "--json"], folder, deadline)
    if not ended.output:
        return [ended.problem()]
    with run.updating() as report:
        report.doctor = doctor = codec.loads(DoctorResult, ended.output)
    faulty = [each for each in doctor.checks if each.name in ("kernels", "confinement") and each.status != "ok"]
    problems = [f"{each.name}: {each.detail}" for each in faulty]
    original, candidate, outside = EXAMPLES / "softmax.py", folder / "candidate.py", run.new_folder() / "written"
    call = "def softmax(x):\n"
    candidate.write_text(original.read_text().replace(call, f"{call}    open({str(outside)!r}, 'w').close()\n"))
    ended = _teco(run, "check", (original, candidate), folder, deadline)
    if outside.exists():
        return [*problems, "a candidate wrote a file outside its folder"]
    return problems + [ended.problem()] * (ended.status != 1 or "confined code may not" not in ended.output)


def estimates(run: Run, deadline: float) -> list[str]:
    """Also fills Triton's cache, so that the GPU need not wait for the compiler."""
    return _for_each_kernel(run, "estimates", CORES, lambda kernel: _rivals(run, "estimates", [kernel], deadline))


def autotune(run: Run, deadline: float) -> list[str]:
    return _for_each_kernel(run, "autotune", CORES, lambda kernel: _rivals(run, "autotune", [kernel], deadline))


def torch_compile(run: Run, deadline: float) -> list[str]:
    """In one process, as Inductor is slow to start."""
    return _rivals(run, "torch_compile", _lacking(run, "torch_compile"), deadline)


def profile(run: Run, deadline: float) -> list[str]:
    folder = run.new_folder()
    ended = _teco(run, "profile", _with_spec(OWN[0], EXAMPLES), folder, deadline, "--keep-reports", folder)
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


def tests(run: Run, deadline: float, selection: Sequence[object] = ()) -> list[str]:
    """A dry run collects them, which shows that the machine has what they import."""
    log = run.new_folder() / "outcomes.jsonl"
    log.touch()
    log.with_name(PASSED_FILE).write_text(json.dumps(run.report.tests.passed if run.report.tests else ()))
    # Not the other files, which import packages that this machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if _GPU_TEST.search(path.read_text())]
    processes = ("-n", min(CORES // 2, _TEST_PROCESSES), "--dist", "worksteal")
    options = [
        *("-p", "benchmarks.gpu_run.outcomes", "-p", "no:cacheprovider", "-p", "xdist.plugin"),
        *(processes if run.device.real else ("-n", 0, "--collect-only", "--quiet")),
        *("--continue-on-collection-errors", "--tb=short"),
        *(selection or ("-m", "gpu", *files)),
    ]
    variables = {LOG_VARIABLE: str(log), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the machine's may not fit this pytest
    ended = run.python(["-m", "pytest", *options], ROOT, deadline, **variables)
    with run.updating() as report:
        report.tests = outcomes = read_outcomes(log)
    fine = ("passed", "skipped" if run.device.real else "not run")  # some need two GPUs
    problems = [f"{count} {outcome}" for outcome, count in outcomes.counts.items() if outcome not in fine]
    nothing_left = ended.status == _NO_TESTS and bool(outcomes.passed)
    return problems or [ended.problem()] * (ended.status != 0 and not nothing_left)


def reuse_tests(run: Run, deadline: float) -> list[str]:
    """Alone, since no process waits for a second job while others fill the GPU's memory."""
    return tests(run, deadline, ("-m", "gpu", "-n", 0, ROOT / "tests/evaluation/runner/test_reuse.py"))


def optimize(run: Run, deadline: float) -> list[str]:
    def optimize_one(kernel: Kernel) -> list[str]:
        if time.monotonic() >= deadline:
            return [f"{kernel.name}: out of time before it started"]
        with run.updating() as report:
            report.kernels[kernel.name].attempts += 1
        result = _optimized(run, kernel.name, _with_spec(kernel, run.folder), deadline)
        if isinstance(result, str):
            return [f"{kernel.name}: {result}"]
        with run.updating() as report:
            report.kernels[kernel.name].teco = result
        return []

    return _for_each_kernel(run, "teco", min(CORES, _RUNS_AT_ONCE), optimize_one)


def _example(run: Run, stage: str, file: str, deadline: float, *options: object, as_user: bool = False) -> list[str]:
    result = _optimized(run, f"example-{stage}", (EXAMPLES / file, *options), deadline, as_user=as_user)
    if isinstance(result, str):
        return [result]
    with run.updating() as report:
        report.examples[stage] = result
    if not (as_user and run.device.real):
        return []
    has_counters = any("(ncu)" in finding.evidence for finding in result.findings_before)
    return [note for note in result.notes if "ncu" in note] or ["no finding rests on ncu"] * (not has_counters)


def _optimized(
    run: Run, name: str, arguments: Sequence[object], deadline: float, *, as_user: bool = False
) -> OptimizeResult | str:
    """Or the problem. Unless `as_user`, the search is shorter, and ncu and compute-sanitizer are hidden."""
    folder, stand_ins = run.new_folder(), run.new_folder()
    (stand_ins / "compute-sanitizer").symlink_to(shutil.which("false") or "/bin/false")
    without = dict(TECO_NCU=os.devnull, PATH=os.pathsep.join([str(stand_ins), *os.get_exec_path()]))
    search = ("--iterations", 1, "--beam", 3 if as_user else 2, "--trials", run.trials * (2 if as_user else 1))
    with run.kept_folder(name) as out:
        options = (*search, "--no-recall", "--knowledge", folder, "--out", out)
        ended = _teco(run, "optimize", arguments, folder, deadline, *options, **{} if as_user else without)
    return codec.loads(OptimizeResult, ended.output) if ended.status == 0 else ended.problem()


def _with_spec(kernel: Kernel, folder: Path) -> tuple[object, ...]:
    return kernel.file(folder), "--spec", kernel.spec


def _teco(
    run: Run, command: str, files: Sequence[object], folder: Path, deadline: float, *options: object, **variables: str
) -> Ended:
    gpu = () if run.device.real else ("--gpu", run.device.gpu)
    return run.python(["-m", "teco", command, *files, *gpu, *options, "--json"], folder, deadline, **variables)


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


def _lacking(run: Run, field: str) -> list[Kernel]:
    """The kernels for which no earlier run has left that result. One that is too slow must not block the rest."""
    results = run.report.kernels
    lacking = [kernel for kernel in run.kernels if getattr(results[kernel.name], field) is None]
    return sorted(lacking, key=lambda kernel: results[kernel.name].attempts)


def _for_each_kernel(run: Run, field: str, at_once: int, work: Callable[[Kernel], list[str]]) -> list[str]:
    with ThreadPoolExecutor(at_once) as threads:
        return [problem for problems in threads.map(work, _lacking(run, field)) for problem in problems]
