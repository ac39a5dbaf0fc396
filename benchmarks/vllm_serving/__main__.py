"""What the built-in strategies gain on vLLM's kernels at the sizes of a serving engine, by default on the A100.

    uv run python -m benchmarks.vllm_serving ARENA/tasks/triton2triton/vllm out [--teco OTHER_CHECKOUT]

Each file in specs/ is named after a task of the even half. Each run has no model and no recall. A second run with the
same output folder goes on where the first stopped. Other arguments, such as --gpu, go to `teco optimize`.
"""

import argparse
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.served_calls.optimizing import ROOT, KernelFiles, Optimized, optimize
from teco.hardware.gpus import DEFAULT_GPU

SPECS = sorted(Path(__file__).with_name("specs").resolve().glob("*/*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("out", type=Path, help="the folder that keeps each kernel's run")
    parser.add_argument("--teco", type=Path, default=ROOT, help="the checkout that optimises (default: this one)")
    parser.add_argument("--side-by-side", type=int, default=1, help="how many kernels are optimised at once")
    arguments, options = parser.parse_known_args()
    files = {spec: next(arguments.tasks.resolve().glob(f"triton_{spec.stem}/source/*.py"), None) for spec in SPECS}
    if missing := [spec.stem for spec, file in files.items() if not file]:
        parser.error(f"{arguments.tasks} has no task triton_{missing[0]}")

    def result_of(spec: Path) -> Optimized | None:
        (folder := arguments.out.resolve() / spec.stem).mkdir(parents=True, exist_ok=True)
        kernel = KernelFiles(folder, files[spec], spec)
        try:
            return optimize(kernel, arguments.teco.resolve(), ["--no-recall", *options], DEFAULT_GPU.name)
        except subprocess.CalledProcessError:
            return None

    speedups = []
    with ThreadPoolExecutor(max(1, arguments.side_by_side)) as threads:
        for spec, result in zip(SPECS, threads.map(result_of, SPECS), strict=True):
            outcome = f"{result.speedup:.2f}x in {result.seconds:.0f} s" if result else "failed"
            print(f"{spec.stem:34}{outcome}", flush=True)
            speedups.append(result.speedup if result else 1.0)
    print(f"{statistics.geometric_mean(speedups):.2f}x estimated over {len(speedups)} kernels, with failures as 1.0")


if __name__ == "__main__":
    main()
