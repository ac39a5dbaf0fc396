"""How many of TritonBench-G's files get a profile at their performance script's shapes, and their values checked.

    uv run python -m benchmarks.tritonbench_reach results.jsonl [NAME ...]

Each file adds a line, and those that have one are skipped, so it can be stopped and started. Names are run again.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import WorkerPool
from teco.records import codec
from teco.records.errors import TecoError
from teco.records.text import gist, one_line

SUITE = Path(__file__).parent.parent / "TritonBench" / "data" / "TritonBench_G_v1"


@dataclass
class Reach:
    name: str
    profiled: bool = False  # on at least one of the script's calls
    checked: bool = False  # defined values were compared on one of its own calls, where a planted corruption fails
    reason: str = ""
    notes: tuple[str, ...] = ()
    unsound: tuple[str, ...] = ()
    seconds: float = 0.0


def reach_of(file: Path, pool: WorkerPool) -> Reach:
    reach, began = Reach(file.stem), time.monotonic()
    try:
        with open_evaluator(EvaluatorSetup(file, gpu="a100-sxm4-80gb"), pool=pool) as evaluator:
            reach.profiled, reach.notes = evaluator.workload.origin == "tritonbench", evaluator.workload.notes
            verdict = evaluator.verifier.soundness("quick")
            reach.checked = bool(verdict.verified)
            reach.unsound = tuple(one_line(str(fault), 600) for fault in verdict.faults)
            if not reach.checked:
                reach.reason = one_line("; ".join(evaluator.verifier.skipped_own_calls()), 600)
    except TecoError as error:
        reach.reason = gist(str(error), 600)
    except Exception as error:
        reach.reason = f"TRACEBACK {error!r}"
    reach.seconds = round(time.monotonic() - began, 1)
    return reach


def read_results(path: Path) -> dict[str, Reach]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {reach.name: reach for reach in (codec.loads(Reach, line) for line in lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    done = read_results(arguments.results)
    files = [SUITE / f"{name}.py" for name in arguments.names] or sorted(
        file for file in SUITE.glob("*.py") if file.stem not in done
    )

    def run(file: Path) -> None:
        with pool.lend() as lent:
            lent.width = 1  # files already run side by side
            line = codec.dumps(reach_of(file, lent))
        with arguments.results.open("a") as results:
            results.write(line + "\n")

    with WorkerPool() as pool, ThreadPoolExecutor(pool.width) as threads:
        list(threads.map(run, files))
    results = read_results(arguments.results).values()
    for reach in results:
        if reach.reason:
            print(f"{reach.name}: {reach.reason}")
    profiled, checked = sum(r.profiled for r in results), sum(r.checked for r in results)
    unsound = sum(bool(r.unsound) for r in results)
    print(f"of {len(results)} files, {profiled} are profiled and {checked} checked; {unsound} originals are unsound")


if __name__ == "__main__":
    main()
