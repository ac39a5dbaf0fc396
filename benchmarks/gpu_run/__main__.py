"""The GPU tests, a live ncu profile, estimates against measurements, and TECO beside triton.autotune and torch.compile.

python -m benchmarks.gpu_run OUT [--dry-run]
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_run import stages
from benchmarks.gpu_run.kernels import EXAMPLES, OWN, SUITE, TRITONBENCH
from benchmarks.gpu_run.record import KernelResult, Report, Stage
from benchmarks.gpu_run.run import REPORT_FILE, Run
from teco.evaluation.machine import choose_device, read_environment
from teco.evaluation.runner.pool import WorkerPool
from teco.records.errors import InputError, TecoError, UncheckableError

StageFunction = Callable[[Run, float], list[str]]

# Shares of the time. The stages of a round run side by side, and what a round leaves goes to the later ones.
ROUNDS: tuple[tuple[int, tuple[StageFunction, ...]], ...] = (
    (65, (stages.estimates, stages.torch_compile)),
    (60, (stages.autotune, stages.profile)),
    (125, (stages.tests,)),
    (280, (stages.optimize,)),
)
NAMES = [stage.__name__ for _, together in ROUNDS for stage in together]
_NEEDS_A_CARD = {"torch_compile": "Inductor needs a real GPU", "tests": "they need a real GPU"}
_DRY_NOTES = {"profile": "skipped ncu, which needs a real GPU", "estimates": "skipped comparing them with measurements"}
_SPARE_SECONDS = 10  # to end the last children and delete their files


def run_rounds(run: Run, end: float, rounds: Sequence[tuple[int, Sequence[StageFunction]]] = ROUNDS) -> None:
    wanted = [
        (share, [stage for stage in together if run.report.stages[stage.__name__].status == "waiting"])
        for share, together in rounds
    ]
    wanted = [(share, together) for share, together in wanted if together]
    began, total, used = time.monotonic(), sum(share for share, _ in wanted), 0
    for share, together in wanted:
        used += share
        with ThreadPoolExecutor() as threads:
            for stage in together:
                threads.submit(_run_stage, run, stage, began + (end - began) * used / total)


def _run_stage(run: Run, function: StageFunction, deadline: float) -> None:
    stage, began = run.report.stages[function.__name__], time.monotonic()
    try:
        with run.updating():
            stage.status = "running"
        problems = function(run, deadline)
    except Exception:
        problems = [traceback.format_exc()]
    with run.updating():
        stage.status, stage.seconds = "incomplete" if problems else "done", round(time.monotonic() - began, 1)
        stage.notes += problems
    print(f"{function.__name__}: {stage.status} after {stage.seconds:.0f} s", *problems, sep="\n  ", file=sys.stderr)


def _planned(name: str, options: argparse.Namespace) -> Stage:
    if name not in options.stages:
        return Stage("skipped", notes=["not asked for"])
    if options.dry_run and name in _NEEDS_A_CARD:
        return Stage("skipped", notes=[_NEEDS_A_CARD[name]])
    return Stage(notes=[_DRY_NOTES[name]] if options.dry_run and name in _DRY_NOTES else [])


def _prepare(options: argparse.Namespace, scratch: Path) -> Run:
    has_suite = all(kernel.file(options.suite).is_file() for kernel in TRITONBENCH)
    known = {kernel.name: kernel for kernel in (TRITONBENCH if has_suite else OWN)}
    if unknown := [name for name in options.kernels if name not in known]:
        raise InputError(f"no kernel is named {unknown[0]}; choose from {', '.join(known)}")
    kernels = [known[name] for name in dict.fromkeys(options.kernels or known)]
    if options.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with WorkerPool() as pool:
        environment = read_environment(pool)
    gpu, device = choose_device(options.dry_run, environment)
    if not device.real and not options.dry_run:
        raise UncheckableError("torch finds no NVIDIA GPU here; --dry-run takes the virtual one")
    report = Report(
        timing="measured" if device.real else "estimated",
        gpu=gpu.name,
        environment=environment,
        kernels_from="TritonBench" if has_suite else "examples",
        stages={name: _planned(name, options) for name in NAMES},
        kernels={kernel.name: KernelResult() for kernel in kernels},
    )
    folder = options.suite.resolve() if has_suite else EXAMPLES
    options.out.mkdir(parents=True, exist_ok=True)
    run = Run(report, device, kernels, folder, options.trials, options.out.resolve(), scratch)
    with run.updating():
        return run


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__)
    parser.add_argument("out", type=Path, help=f"the folder for {REPORT_FILE}, ncu's files and the runs")
    parser.add_argument("--dry-run", nargs="?", const="h100-sxm5-80gb", metavar="GPU", help="on a virtual GPU")
    parser.add_argument("--minutes", type=float, default=9.0)
    parser.add_argument("--stages", nargs="+", choices=NAMES, default=NAMES, help="these share all the time")
    parser.add_argument("--kernels", nargs="+", default=(), metavar="NAME")
    parser.add_argument("--trials", type=int, default=5, help="for each of TECO's strategies")
    parser.add_argument("--suite", type=Path, default=SUITE, help="TritonBench-G's folder; without it, the examples")
    options = parser.parse_args()
    # Killed children leave their files behind, and some may still be writing.
    with tempfile.TemporaryDirectory(prefix="gpu-run-", ignore_cleanup_errors=True) as scratch:
        try:
            run = _prepare(options, Path(scratch))
        except (TecoError, OSError) as error:
            print(f"gpu_run: {error}", file=sys.stderr)
            return getattr(error, "exit_code", InputError.exit_code)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: run.interrupted.set())
        run_rounds(run, began + options.minutes * 60 - _SPARE_SECONDS)
    assert run.report.summary is not None
    for contender, speedup in run.report.summary.geometric_means.items():
        print(f"{contender}: {speedup:.2f}x {run.report.timing}, over {len(run.report.summary.compared)} kernels")
    print(run.out / REPORT_FILE)
    return int(any(stage.status not in ("done", "skipped") for stage in run.report.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
