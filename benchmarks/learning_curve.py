"""How good the better of the tuner's first two trials is, as the store sees more matmul problems.

    uv run --group benchmarks python -m benchmarks.learning_curve DATA_DIR --plot docs/learning-curve.svg

DATA_DIR holds matmul_shapes_{a100,h100}.csv.gz, made from AlnisM/autoheuristic-datasets: times measured on
real GPUs for 29 configs of each problem. Only the shapes of real models (hf and timm) are used.

Each training problem goes through `KnowledgeStore.record_run` with all 29 times. Each test problem goes
through `recall`, and then `tune` makes two trials, of which experience may pick one, as in a run. Its judge
looks times up instead of compiling, and gives a config that the table lacks the time of the nearest one
that it has.
"""

import argparse
import csv
import functools
import gc
import gzip
import random
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from teco.hardware.gpus import find_gpu
from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.schema import Attempt, CaseResult, RunRecord, Shape, StoredTrial
from teco.knowledge.store import KnowledgeStore
from teco.records.calls import Argument, Call, TensorMeta
from teco.records.run.strategy import Config, Strategy
from teco.records.timing import Duration, geometric_mean
from teco.tools.tuner import tune
from tests.tools.fake_judge import FakeJudge

KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps")
START = (16, 32, 16, 3, 2)  # the table's first config; the tuner never spends a trial on the source's own
SOURCE = """\
@triton.jit
def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows[:, None] * K + inner[None, :], mask=rows[:, None] < M)
        right = tl.load(b + inner[:, None] * N + columns[None, :], mask=columns[None, :] < N)
        total += tl.dot(left, right)
    tl.store(c + rows[:, None] * N + columns[None, :], total)


def run(x, m, n, k):
    grid = lambda meta: (triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(n, meta["BLOCK_N"]))
    matmul[grid](x, x, x, m, n, k, BLOCK_M=16, BLOCK_N=32, BLOCK_K=16, num_stages=3, num_warps=2)
"""
_WORKLOAD = FakeJudge(SOURCE, []).workload
KERNEL, FINGERPRINT = characterize(_WORKLOAD, (), ()), fingerprint(_WORKLOAD)
TRITON = "3.0"  # the tables do not say; it only has to be the same throughout
SEEN = (10, 50, 150)


@dataclass(frozen=True)
class Problem:
    gpu: str
    sizes: tuple[int, ...]  # M, N, K
    call: Call
    ms: dict[tuple[int, ...], float] = field(default_factory=dict, compare=False)

    def regret(self, config: tuple[int, ...]) -> float:
        return self.ms[config] / min(self.ms.values())


def read_table(folder: Path, gpu: str) -> tuple[list[Problem], list[Problem]]:
    splits: dict[str, dict[object, Problem]] = {"train": {}, "test": {}}
    with gzip.open(folder / f"matmul_shapes_{gpu}.csv.gz", "rt") as file:
        for row in (row for row in csv.DictReader(file) if row["source"] in ("hf", "timm")):
            m, n, k = (int(row[name]) for name in "MNK")
            a = TensorMeta((m, k), (int(row["stride_am"]), int(row["stride_ak"])), row["dtype"])
            b = TensorMeta((k, n), (int(row["stride_bk"]), int(row["stride_bn"])), row["dtype"])
            call = Call((Argument("a", "tensor", a), Argument("b", "tensor", b)))
            problem = splits[row["split"]].setdefault((row["source"], call), Problem(gpu, (m, n, k), call))
            problem.ms[tuple(int(row[name]) for name in KNOBS)] = float(row["time_ms"])
    return list(splits["train"].values()), list(splits["test"].values())


def learn(store: KnowledgeStore, problem: Problem, number: int) -> None:
    times = {config: Duration(ms, "measured") for config, ms in problem.ms.items()}
    baseline, best = times[START], min(times.values(), key=lambda each: each.ms)
    trials = tuple(StoredTrial(dict(zip(KNOBS, config, strict=True)), (each,)) for config, each in times.items())
    strategy = Strategy("tune", "tile_sizes", "try every config", 0.5, origin="built_in")
    store.record_run(
        RunRecord(
            run_id=f"{problem.gpu}-{number}",
            file="matmul.py",
            target="run",
            fingerprint=FINGERPRINT,
            gpu=find_gpu(problem.gpu).name,
            triton_version=TRITON,
            timing="measured",
            characteristics=KERNEL,
            cases=(CaseResult(str(problem.sizes), Shape.of(problem.call), baseline, best),),
            attempts=(Attempt(strategy, "won", (baseline / best,), trials=trials),),
        )
    )


@functools.cache
def two_trials(
    problem: Problem, hints: tuple[tuple[tuple[str, int], ...], ...] = (), correction: tuple[float, ...] = ()
) -> float:
    table = list(problem.ms)

    def look_up(settings: Config, sizes: object) -> float:
        octaves = np.abs(np.log2(np.array(table) / [settings[name] for name in KNOBS])).sum(axis=1)
        return problem.ms[table[octaves.argmin()]]

    judge = FakeJudge(SOURCE, [problem.sizes], look_up)
    experience = {"hints": list(map(dict, hints)), "correction": correction, "most_recalled": 1}
    trials = tune(SOURCE, judge, find_gpu(problem.gpu), trials=2, seed=0, **experience).trials
    return min(trial.profiles[0].time.ms for trial in trials) / min(problem.ms.values())


def score(store: KnowledgeStore, problems: Iterable[Problem]) -> float:
    regrets = []
    for problem in problems:
        recall = store.recall(problem.gpu, TRITON, KERNEL, FINGERPRINT, [problem.call])
        # One trial needs one hint, and a spare in case the tuner rules that out. Few hints repeat often.
        hints = tuple(tuple(config.items()) for config in recall.configs[:2])
        regrets.append(two_trials(problem, hints, recall.correction))
    return geometric_mean(regrets)


def nearest_shapes(seen: Sequence[Problem], problems: Iterable[Problem]) -> float:
    """The baseline: the two configs with the least mean log regret on the five nearest shapes, by log size."""
    table = list(seen[0].ms)
    points = np.log([each.sizes for each in seen])
    logs = np.log([[each.regret(config) for config in table] for each in seen])
    regrets = []
    for problem in problems:
        nearest = np.square(points - np.log(problem.sizes)).sum(axis=1).argsort(kind="stable")[:5]
        regrets.append(min(problem.regret(table[column]) for column in logs[nearest].mean(axis=0).argsort()[:2]))
    return geometric_mean(regrets)


Curve = dict[int, list[float]]  # by problems seen, a score for each order


def curves(
    train: list[Problem], test: list[Problem], orders: int, before: Sequence[Problem] = ()
) -> tuple[Curve, Curve]:
    """TECO's and the baseline's. `before` is what the store knows of another GPU."""
    ours: Curve = {}
    baseline: Curve = {}
    for seed in range(orders):
        order = random.Random(seed).sample(train, len(train))
        # With none or all of them seen, the order makes no difference.
        stops = (0, *SEEN, len(train)) if seed == 0 else SEEN
        with tempfile.TemporaryDirectory() as folder:
            store = KnowledgeStore(Path(folder))
            for number, problem in enumerate(before):
                learn(store, problem, number)
            for count in range(stops[-1] + 1):
                if count:
                    learn(store, order[count - 1], count)
                if count in stops:
                    ours.setdefault(count, []).append(score(store, test))
                if count in stops and count:
                    baseline.setdefault(count, []).append(nearest_shapes(order[:count], test))
    return ours, baseline


def report(name: str, curve: Curve) -> None:
    cells = [
        f"{count}: {geometric_mean(scores):.3f}" + f" ({min(scores):.3f}-{max(scores):.3f})" * (len(scores) > 1)
        for count, scores in sorted(curve.items())
    ]
    print(f"  {name:26}", "  ".join(cells), flush=True)


def plot(results: dict[str, dict[str, Curve]], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "teco"}
    figure, axes = pyplot.subplots(1, len(results), figsize=(9, 3.6), sharey=True, layout="constrained")
    for axis, (gpu, named) in zip(axes, results.items(), strict=True):
        for name, curve in named.items():
            counts = sorted(count for count in curve if count)
            axis.plot(counts, [geometric_mean(curve[count]) for count in counts], marker="o", label=name)
        axis.axhline(named["TECO"][0][0], color="grey", linestyle="--", label="TECO, starter store alone")
        axis.set(title=gpu.upper(), xlabel="problems seen on this GPU", xscale="log", ylim=(1, None))
        axis.set_xticks(counts, map(str, counts))
        axis.minorticks_off()
        axis.legend(frameon=False)
    axes[0].set_ylabel("better of two trials / best config")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--orders", type=int, default=5, help="random orders of the training problems")
    parser.add_argument("--transfer-orders", type=int, default=1, help="the same, after all of A100")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    started = time.perf_counter()
    tables = {gpu: read_table(arguments.data, gpu) for gpu in ("a100", "h100")}
    gc.set_threshold(100_000)  # thousands of recalls over the same records would be mostly collection
    results: dict[str, dict[str, Curve]] = {}
    for gpu, (train, test) in tables.items():
        print(f"{gpu}: {len(train)} to train, {len(test)} to test. Two trials / best, by problems seen:")
        report("no recall", {0: [geometric_mean([two_trials(problem) for problem in test])]})
        ours, baseline = curves(train, test, arguments.orders)
        results[gpu] = {"TECO": ours, "five nearest shapes": baseline}
        report("TECO", ours)
        report("five nearest shapes", baseline)

    train, test = tables["h100"]
    held_out = {problem.call for problem in test}
    a100 = [problem for problem in tables["a100"][0] if problem.call not in held_out]
    print(f"h100, after the {len(a100)} A100 training problems that are not H100 test problems:")
    results["h100"]["TECO after A100"], _ = curves(train, test, arguments.transfer_orders, a100)
    report("TECO after A100", results["h100"]["TECO after A100"])
    same_orders = {count: scores[: arguments.transfer_orders] for count, scores in results["h100"]["TECO"].items()}
    report("the same orders without", same_orders)
    if arguments.plot:
        plot(results, arguments.plot)
    print(f"{time.perf_counter() - started:.0f} s, of which {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
