"""What the built-in strategies gain on TritonBench-G files that have room to gain, by default on the A100.

    uv run python -m benchmarks.builtin_gains TritonBench/data/TritonBench_G_v1 out [--teco OTHER_CHECKOUT]

It takes one half's files in a seeded order, and keeps those whose original is under half of the A100's roofline at
its largest size. This checkout chooses them, whichever one optimises. Each run has no model and no recall. A second run
with the same output folder goes on where the first stopped. Other arguments, such as --gpu, go to `teco optimize`.
"""

import argparse
import hashlib
import itertools
import random
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.halves import is_held_out
from benchmarks.served_calls.optimizing import ROOT, KernelFiles, optimize
from teco.evaluation.describing import memory_fault
from teco.evaluation.evaluator import profile_on
from teco.evaluation.machine import Machine
from teco.evaluation.runner.pool import WorkerPool
from teco.evaluation.verification.sizing import total_elements
from teco.hardware.gpus import DEFAULT_GPU
from teco.hardware.roofline import roofline
from teco.records import codec
from teco.records.errors import TecoError
from teco.workload.discovery import read_kernel_file

_MOST_SHARE = 0.5


@dataclass(frozen=True)
class Original:
    name: str
    share: float | None  # of the roofline at its largest size, unless it cannot be timed


@dataclass(frozen=True)
class Gain:
    original: Original
    speedup: float = 1.0
    seconds: float = 0.0
    failed: bool = False


def share_of_roofline(file: Path, pool: WorkerPool) -> float | None:
    try:
        opened = Machine(pool, DEFAULT_GPU.name).recorded_specs(read_kernel_file(file)).with_calls()
        for item in sorted(opened.workload.cases, key=lambda item: -total_elements(item.call)):
            [profile] = profile_on(opened.harness, None, [item.case], opened.workload)
            if profile.time and profile.launches and not memory_fault(profile.io_bytes, DEFAULT_GPU):
                return roofline(DEFAULT_GPU, profile).share
    except TecoError:
        pass
    return None


def originals(files: Sequence[Path], folder: Path) -> Iterator[Original]:
    folder.mkdir(parents=True, exist_ok=True)
    with WorkerPool() as pool:
        for file in files:
            if not (saved := folder / f"{file.stem}.json").exists():
                saved.write_text(codec.dumps(Original(file.stem, share_of_roofline(file, pool))))
            yield codec.loads(Original, saved.read_text())


def slow_originals(suite: Path, out: Path, half: str, count: int, seed: int) -> list[Original]:
    files = sorted(file for file in suite.glob("*.py") if is_held_out(file.stem) == (half == "odd"))
    random.Random(seed).shuffle(files)
    slow = (each for each in originals(files, out / "originals") if each.share is not None and each.share < _MOST_SHARE)
    return list(itertools.islice(slow, count))


def gain_of(
    original: Original, suite: Path, runs: Path, checkout: Path, options: Sequence[str], store: Path | None = None
) -> Gain:
    """The run starts from a copy of `store`."""
    (folder := runs / original.name).mkdir(parents=True, exist_ok=True)
    if not (failed := folder / "failed").exists():
        try:
            kernel = KernelFiles(folder, suite / f"{original.name}.py")
            result = optimize(kernel, checkout, options, DEFAULT_GPU.name, store)
            return Gain(original, result.speedup, result.seconds)
        except subprocess.CalledProcessError as error:
            failed.write_text(error.output)
    return Gain(original, failed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path, help="the folder that keeps each file's run")
    parser.add_argument("--teco", type=Path, default=ROOT, help="the checkout that optimises (default: this one)")
    parser.add_argument("--half", choices=("even", "odd"), default="odd", help="TECO is developed on the even half")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--order-seed", type=int, default=0)
    parser.add_argument("--side-by-side", type=int, default=1, help="how many files are optimised at once")
    arguments, options = parser.parse_known_args()
    suite, out, checkout = arguments.suite.resolve(), arguments.out.resolve(), arguments.teco.resolve()
    if not (checkout / "teco" / "__main__.py").is_file():
        parser.error(f"{checkout} is not a checkout of TECO")
    if min(arguments.count, arguments.side_by_side) < 1:
        parser.error("--count and --side-by-side must be at least 1")
    if not (chosen := slow_originals(suite, out, arguments.half, arguments.count, arguments.order_seed)):
        parser.error(f"{suite} has no original of the {arguments.half} half that is under half of the roofline")
    options = ["--no-recall", *options]
    runs = out / hashlib.sha256(repr([str(checkout), *options]).encode()).hexdigest()[:8]
    print(f"the runs are in {runs}", flush=True)
    speedups = []
    with ThreadPoolExecutor(arguments.side_by_side) as threads:
        for gain in threads.map(lambda original: gain_of(original, suite, runs, checkout, options), chosen):
            outcome = "failed" if gain.failed else f"{gain.speedup:.2f}x in {gain.seconds:.0f} s"
            print(f"{gain.original.name:36}{gain.original.share:4.0%} of the roofline  {outcome}", flush=True)
            speedups.append(gain.speedup)
    print(f"{statistics.geometric_mean(speedups):.2f}x estimated over {len(speedups)} files, with failures as 1.0")


if __name__ == "__main__":
    main()
