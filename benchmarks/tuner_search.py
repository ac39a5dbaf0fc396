"""How close the tuner gets to the best config of an exhaustive table of real timings, in few trials.

    uv run --group benchmarks python -m benchmarks.tuner_search matmul_exhaustive_a100.csv.gz

The table is Triton's tutorial matmul on an A100, from github.com/Lxdfs58/RL-Triton-Autotuning. It stands
in for the evaluator, and the rest is the product: the knobs are found in the source below, each trial is
an edited source, and the search is the one that `tune` runs. Each size and seed starts from a random
config. Every look-up is a trial, the start and failures too. All methods choose from the table's values.
"""

import argparse
import csv
import gzip
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import optuna

from teco.hardware.gpus import find_gpu
from teco.records.calls import Call
from teco.records.kernel import Location
from teco.records.profile import CaseProfile, Launch
from teco.records.timing import Duration, geometric_mean
from teco.records.verdict import Fault, Tier, Verdict
from teco.records.work import KernelWork, Resources
from teco.records.workload import Case, Target, TimedCase, Workload
from teco.tools.knobs import find_knobs
from teco.tools.tuner.search import ConfigSearch

AXES = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "num_stages", "num_warps")
BUDGETS = (10, 20, 50)
GPU = find_gpu("a100-sxm4-80gb")

Point = tuple[int, ...]
Table = dict[Point, float]  # milliseconds; infinite for a failure

SOURCE = """
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    program = tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(program // tiles_n, program % tiles_n, tiles_m, tiles_n, GROUP_M)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    a += (rows % M)[:, None] * stride_am + inner[None, :] * stride_ak
    b += inner[:, None] * stride_bk + (columns % N)[None, :] * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        left = tl.load(a, mask=inner[None, :] < K - step * BLOCK_K, other=0.0)
        right = tl.load(b, mask=inner[:, None] < K - step * BLOCK_K, other=0.0)
        total = tl.dot(left, right, total)
        a += BLOCK_K * stride_ak
        b += BLOCK_K * stride_bk
    c += rows[:, None] * stride_cm + columns[None, :] * stride_cn
    tl.store(c, total.to(tl.float16), mask=(rows[:, None] < M) & (columns[None, :] < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    grid = lambda meta: (triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"]),)
    matmul_kernel[grid](
        a, b, c, M, N, K, *a.stride(), *b.stride(), *c.stride(),
        BLOCK_M={}, BLOCK_N={}, BLOCK_K={}, GROUP_M={}, num_stages={}, num_warps={},
    )
    return c
"""


class TableJudge:
    """Knows less than the evaluator: no registers, no shared memory, and no cause for a failure."""

    def __init__(self, table: Table, shape: tuple[int, int, int]) -> None:
        self.table, self.shape = table, shape
        self.looked_up: list[float] = []
        case = TimedCase(Case("table", "cases", 0), Call(()))
        self.workload = Workload("matmul.py", SOURCE, Target("matmul", ()), "spec", (case,))

    def profile(self, sources: Sequence[str], cases: Sequence[int] | None = None) -> list[tuple[CaseProfile, ...]]:
        return [(self._look_up(source),) for source in sources]

    def verify(self, source: str, tier: Tier = "quick") -> Verdict:
        return Verdict("pass")

    def _look_up(self, source: str) -> CaseProfile:
        config = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+),", source)}
        self.looked_up.append(self.table[tuple(config[axis] for axis in AXES)])
        if math.isinf(self.looked_up[-1]):
            return CaseProfile("table", fault=Fault("timeout", "the table has no time for it"))
        m, n, k = self.shape
        programs = math.ceil(m / config["BLOCK_M"]) * math.ceil(n / config["BLOCK_N"])
        launch = Launch(
            kernel=Location("matmul.py", 2, "matmul_kernel"),
            chain=(),
            grid=(programs, 1, 1),
            constants={axis: config[axis] for axis in AXES[:4]},
            scalars={"M": m, "N": n, "K": k},
            pointers=dict.fromkeys("abc", "float16"),
            resources=Resources(0, 0, 0, config["num_warps"], config["num_stages"]),
            binary=str(config),
            work=KernelWork(programs),
        )
        return CaseProfile("table", Duration(self.looked_up[-1], "measured"), launches=(launch,))


def axis_values(table: Table) -> dict[str, list[int]]:
    return {axis: sorted({point[place] for point in table}) for place, axis in enumerate(AXES)}


def shuffled_that_fit(table: Table, seed: int) -> list[Point]:
    fitting = [p for p in table if (p[0] + p[1]) * p[2] * 2 * max(1, p[4] - 1) <= GPU.max_shared_per_block]
    return random.Random(seed).sample(fitting, len(fitting))


def teco(table: Table, size: int, seed: int) -> list[float]:
    judge = TableJudge(table, (size, size, size))
    for point in shuffled_that_fit(table, seed):
        source = SOURCE.format(*point)
        (start,) = judge.profile([source])
        if start[0].time:
            break
    knobs, listed = find_knobs(source, start, "matmul"), axis_values(table)
    narrowed = [replace(knob, values=tuple(v for v in knob.values if v in listed[knob.name])) for knob in knobs.knobs]
    ConfigSearch(replace(knobs, knobs=tuple(narrowed)), start, judge, GPU, seed=seed).run(
        max(BUDGETS) - len(judge.looked_up)
    )
    return judge.looked_up


def at_random(table: Table, size: int, seed: int) -> list[float]:
    return [table[point] for point in shuffled_that_fit(table, seed)[: max(BUDGETS)]]


def tpe(table: Table, size: int, seed: int) -> list[float]:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    listed, times = axis_values(table), []
    for _ in range(max(BUDGETS)):
        trial = study.ask()
        times.append(
            table[tuple(values[trial.suggest_int(axis, 0, len(values) - 1)] for axis, values in listed.items())]
        )
        study.tell(trial, times[-1])
    return times


METHODS: dict[str, Callable[[Table, int, int], list[float]]] = {
    "TECO": teco,
    "random": at_random,
    "Optuna TPE": tpe,
}


def read_tables(path: Path) -> dict[int, Table]:
    tables: dict[int, Table] = {}
    with gzip.open(path, "rt", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            time = float(row["time_ms"]) if row["status"] == "ok" else math.inf
            tables.setdefault(int(row["M"]), {})[tuple(int(row[axis]) for axis in AXES)] = time
    return tables


def regret(table: Table, times: list[float]) -> float:
    """Best found over best known. A search that found nothing is left with the slowest config that runs."""
    runs = [time for time in table.values() if math.isfinite(time)]
    return min(*times, max(runs)) / min(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    if not options.table.is_file() or options.seeds < 1:
        parser.error("give the table's file, and at least one seed")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = read_tables(options.table)
    print(f"Best time found / best in the table: geometric mean of {len(tables)} sizes x {options.seeds} seeds")
    print(f"{'trials':12}" + "".join(f"{budget:8}" for budget in BUDGETS) + "   worst size at 20")
    for name, method in METHODS.items():
        runs = {
            size: [method(table, size, size + seed) for seed in range(options.seeds)] for size, table in tables.items()
        }
        scores = {
            budget: [geometric_mean([regret(tables[size], times[:budget]) for times in runs[size]]) for size in tables]
            for budget in BUDGETS
        }
        print(
            f"{name:12}"
            + "".join(f"{geometric_mean(scores[budget]):8.3f}" for budget in BUDGETS)
            + f"{max(scores[20]):8.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
