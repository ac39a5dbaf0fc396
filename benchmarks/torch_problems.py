"""How many of KernelBench's problems end in a checked `ModelNew` that launches Triton, with no model.

    uv run python -m benchmarks.torch_problems KernelBench/KernelBench out [--half even]

It takes one half of level 1 without the convolutions, and some of level 2. Each is a `teco optimize` of its own,
on a small budget, whose time and peak memory are taken. The emitted test then runs under Triton's interpreter, which
shares no code with TECO's checks. A second run with the same output folder goes on where the first stopped.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.halves import is_held_out
from benchmarks.served_calls.optimizing import ROOT
from teco.records import codec

BUDGET = ["--iterations", "1", "--beam", "1", "--trials", "4", "--no-recall", "--gpu", "a100-sxm4-80gb"]


@dataclass(frozen=True)
class ProblemOutcome:
    name: str
    seconds: float
    peak_bytes: int
    refusal: str = ""  # the last line that a failed run printed
    has_traceback: bool = False
    launches_triton: bool = False
    meets_tolerance: bool = False
    test_passes: bool = False
    ratio: float = 0.0  # eager's estimate over the module's
    is_faster: bool = False


def problems_of(suite: Path, half: str, seed: int, of_level_2: int) -> dict[str, list[Path]]:
    def level(name: str) -> list[Path]:
        return sorted(file for file in (suite / name).glob("*.py") if is_held_out(file.stem) == (half == "odd"))

    second = level("level2")
    random.Random(seed).shuffle(second)
    return {"level 1": [f for f in level("level1") if "conv" not in f.stem.lower()], "level 2": second[:of_level_2]}


def memory_of(pid: int) -> int:
    """Of a process and all below it, with shared pages counted once."""
    with contextlib.suppress(OSError):
        own = re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        children = " ".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return 1024 * int(own[1] if own else 0) + sum(memory_of(int(child)) for child in children)
    return 0


def outcome_of(file: Path, folder: Path) -> ProblemOutcome:
    if not (saved := folder / "outcome.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        saved.write_text(codec.dumps(_attempt(file, folder)))
    return codec.loads(ProblemOutcome, saved.read_text())


def _attempt(file: Path, folder: Path) -> ProblemOutcome:
    command = [sys.executable, "-m", "teco", "optimize", str(file), "--json", "--knowledge", "store", *BUDGET]
    began, peak, environment = time.monotonic(), 0, os.environ | {"PYTHONPATH": str(ROOT)}
    with (folder / "result.json").open("w") as output, (folder / "stderr.log").open("w") as log:
        run = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=log)
        while run.poll() is None:
            peak = max(peak, memory_of(run.pid))
            time.sleep(0.25)
    seconds, printed = time.monotonic() - began, (folder / "stderr.log").read_text()
    if run.returncode:
        return ProblemOutcome(file.stem, seconds, peak, printed.strip().rpartition("\n")[2], "Traceback" in printed)
    result = json.loads((folder / "result.json").read_text())
    test = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", os.devnull, result["test"]]
    tested = subprocess.run(
        test, cwd=folder, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    (folder / "test.log").write_text(tested.stdout)
    return ProblemOutcome(
        file.stem,
        seconds,
        peak,
        has_traceback="Traceback" in printed,
        launches_triton=result["torch"]["launches_triton"],
        meets_tolerance=bool(result["suite"]["met"]),
        test_passes=tested.returncode == 0,
        ratio=result["cases"][0]["baseline_ms"] / result["cases"][0]["ms"],
        is_faster=result["speedup"] > 1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the folder that holds level1 and level2")
    parser.add_argument("out", type=Path, help="the folder that keeps each problem's run")
    parser.add_argument("--half", choices=("even", "odd"), default="even", help="TECO is developed on the even half")
    parser.add_argument("--order-seed", type=int, default=0)
    parser.add_argument("--of-level-2", type=int, default=15, help="how many of its problems are taken")
    parser.add_argument("--side-by-side", type=int, default=1, help="how many problems are optimised at once")
    arguments = parser.parse_args()
    levels = problems_of(arguments.suite.resolve(), arguments.half, arguments.order_seed, arguments.of_level_2)
    for level, files in levels.items():
        if not files:
            parser.error(f"{arguments.suite} has no problem of {level}")
        outcomes = []
        with ThreadPoolExecutor(arguments.side_by_side) as threads:
            for each in threads.map(lambda file: outcome_of(file, arguments.out.resolve() / file.stem), files):
                words = each.refusal or (f"{each.ratio:.2f}x estimated" if each.launches_triton else "only torch")
                words += ", but its test fails" * (each.launches_triton and not each.test_passes)
                print(
                    f"{each.name[:44]:45}{each.seconds:4.0f} s {each.peak_bytes / 2**30:4.1f} GB  {words}", flush=True
                )
                outcomes.append(each)
        answers = [each for each in outcomes if each.launches_triton]
        print(
            f"{level}: {len(answers)} of {len(outcomes)} launch Triton. Of those, "
            f"{sum(each.meets_tolerance for each in answers)} meet the suite's tolerance, "
            f"{sum(each.test_passes for each in answers)} pass their test, and "
            f"{sum(each.is_faster for each in answers)} are estimated to beat eager torch. "
            f"At most {max(each.seconds for each in outcomes):.0f} s and "
            f"{max(each.peak_bytes for each in outcomes) / 2**30:.1f} GB; "
            f"{sum(each.has_traceback for each in outcomes)} tracebacks"
        )


if __name__ == "__main__":
    main()
