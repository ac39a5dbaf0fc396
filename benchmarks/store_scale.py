"""What the store costs at 1,000 and 10,000 runs.

    uv run --group benchmarks python -m benchmarks.store_scale

The runs are made up, in the size of real ones: each is of a different kernel, with six cases, four attempts,
40 trials, a winner's source and three pieces of advice. All are on one GPU, so that the hardware filter
removes nothing. There is a lesson for every 50 runs.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.schema import (
    AdviceUse,
    Attempt,
    CaseResult,
    KernelCharacteristics,
    RunRecord,
    Shape,
    StoredTrial,
    Winner,
)
from teco.knowledge.storage.formats import run_bytes
from teco.knowledge.storage.index import pattern_path
from teco.knowledge.store import KnowledgeStore
from teco.knowledge.vocabulary import OPERATION_WORDS, TAGS
from teco.records.run.strategy import FAMILIES, Strategy
from teco.records.timing import Duration
from tests.knowledge.samples import A100, call


def made_up_run(number: int) -> RunRecord:
    dice = random.Random(number)
    timing = dice.choice(("measured", "estimated"))

    def weights(names: list[str]) -> dict[str, float]:
        share = round(dice.uniform(0.5, 0.9), 3)
        return dict(zip(dice.sample(names, 2), (share, round(1 - share, 3)), strict=True))

    def duration() -> Duration:
        return Duration(dice.uniform(0.1, 2), timing)

    def attempt(family: str) -> Attempt:
        configs = [{"BLOCK": 2 ** dice.randint(4, 12), "num_warps": 2 ** dice.randint(0, 4)} for _ in range(10)]
        return Attempt(
            Strategy(family, family, FAMILIES[family], 0.5),
            dice.choice(("won", "no_gain", "failed")),
            tuple(dice.uniform(0.7, 2) for _ in range(6)),
            trials=tuple(StoredTrial(config, tuple(duration() for _ in range(6))) for config in configs),
        )

    families = ["tile_sizes", "warps_and_stages", *dice.sample(list(FAMILIES)[2:], 2)]
    attempts = tuple(map(attempt, families))
    shapes = [Shape.of(call(dice.randint(1, 9999), dice.randint(1, 9999))) for _ in range(6)]
    return RunRecord(
        run_id=f"20260101-{number:06}-kernel",
        file=f"kernel_{number}.py",
        target="kernel",
        fingerprint=f"{number:020}",
        gpu=A100,
        triton_version=dice.choice(("3.5.1", "3.6.0")),
        timing=timing,
        characteristics=KernelCharacteristics(
            weights(list(OPERATION_WORDS)),
            weights(["memory_bound", "compute_bound", "spills", "few_programs"]),
            weights(["tiled", "row_wise", "gather"]),
            weights(["float16", "float32", "bfloat16"]),
            tuple(dice.sample(sorted(TAGS), 10)),
        ),
        cases=tuple(CaseResult(str(shape.sizes), shape, duration(), duration()) for shape in shapes),
        attempts=attempts,
        winners=(Winner(attempts[0].strategy, "x = tl.load(pointer + offsets)\n" * 150, {"BLOCK": 64}, (0, 1)),),
        advice=tuple(
            AdviceUse(pattern_path(family, A100), dice.choice(("helped", "did_not_help", "unused")))
            for family in families[1:]
        ),
    )


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(name: str, action: Callable[[], object], repeats: int) -> None:
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), _cpu_seconds()
        action()
        walls.append(time.perf_counter() - wall)
        cpus.append(_cpu_seconds() - cpu)
    print(f"  {name:28} {statistics.median(walls):7.3f} s wall {statistics.median(cpus):7.3f} s CPU", flush=True)


def benchmark(root: Path, count: int, repeats: int) -> None:
    folder = root / "knowledge"
    (folder / "runs").mkdir(parents=True)
    store = KnowledgeStore(folder)
    for number in range(count // 50):
        evidence = (Evidence(f"20260101-{number:06}-kernel", note="A fault that was repaired."),)
        store.add_lesson(Lesson(text=f"Lesson {number}.", conditions=Conditions(("dot",)), evidence=evidence))
    for run in map(made_up_run, range(count)):
        (folder / f"runs/{run.run_id}.json").write_bytes(run_bytes(run))
    os.sync()
    # Installed packages have their bytecode cached, so the first command is let to write it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(root / "bytecode")}

    def teco(*words: str) -> Callable[[], object]:
        command = [Path(sys.executable).with_name("teco"), *words, "--knowledge", folder]
        return lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

    query = teco("query", A100, "--tags", "attention,softmax")
    teco("rebuild-index")(), query()
    print(f"{count:,} runs, median of {repeats}, load average {os.getloadavg()[0]:.1f}")
    measure("teco query, whole process", query, repeats)
    # A new store object each time, so that the index is loaded from disk as in a new process.
    fresh = [made_up_run(count + number) for number in range(repeats)]
    new, again = iter(fresh), iter(fresh)
    measure("record a run", lambda: KnowledgeStore(folder).record_run(next(new)), repeats)
    measure("record it again", lambda: KnowledgeStore(folder).record_run(next(again)), repeats)
    kernel, calls = fresh[0].characteristics, [call(2**power) for power in range(6)]
    measure("recall", lambda: KnowledgeStore(folder).recall(A100, "3.6.0", kernel, "new", calls), repeats)
    measure("teco rebuild-index (once)", teco("rebuild-index"), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    for count in arguments.runs:
        with tempfile.TemporaryDirectory() as root:
            benchmark(Path(root), count, arguments.repeats)


if __name__ == "__main__":
    main()
