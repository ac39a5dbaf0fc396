"""How near a dispatcher of a few variants comes to the best configuration for each shape.

Fits the product's tree on the train split of each shapes table and scores it on the test problems of real
models. The tables are measurements from AlnisM/autoheuristic-datasets.
"""

import argparse
import csv
import gzip
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from teco.dispatch.conditions import CallProperties
from teco.dispatch.decision_tree import Cut, Floats, fit_tree
from teco.dispatch.features import features_of, read
from teco.records.calls import Argument, Call, TensorMeta

CONFIG = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps")
PROBLEM = ("source", "split", "dtype", "M", "N", "K", "stride_am", "stride_ak", "stride_bk", "stride_bn")
REAL_MODELS = ("hf", "timm")
MARGIN = 1.03


@dataclass(frozen=True)
class Problems:
    calls: list[CallProperties]
    times: Floats  # problems x configurations, infinite where the table has none

    def take(self, rows: np.ndarray) -> "Problems":
        return Problems([self.calls[row] for row in np.flatnonzero(rows)], self.times[rows])

    def slowdown(self, choices: list[int]) -> float:
        """The geometric mean of the chosen time over the best time."""
        chosen = self.times[np.arange(len(choices)), choices]
        return float(np.exp(np.log(chosen / self.times.min(axis=1)).mean()))


def load(path: Path) -> tuple[Problems, Problems]:
    """All of train, and the real models' problems in test."""
    table: dict[tuple[str, ...], dict[tuple[str, ...], float]] = defaultdict(dict)
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            table[tuple(row[key] for key in PROBLEM)][tuple(row[key] for key in CONFIG)] = float(row["time_ms"])
    configs = sorted({config for times in table.values() for config in times})
    problems = Problems(
        [CallProperties(matmul_call(key[2], *map(int, key[3:]))) for key in table],
        np.array([[times.get(config, np.inf) for config in configs] for times in table.values()]),
    )
    train = np.array([split == "train" for _, split, *_ in table])
    test = np.array([split == "test" and source in REAL_MODELS for source, split, *_ in table])
    return problems.take(train), problems.take(test)


def matmul_call(dtype: str, m: int, n: int, k: int, *strides: int) -> Call:
    a, b = TensorMeta((m, k), strides[:2], dtype), TensorMeta((k, n), strides[2:], dtype)
    return Call((Argument("a", "tensor", a), Argument("b", "tensor", b)))


def dispatch(train: Problems, test: Problems, variants: int) -> tuple[list[int], Cut | int]:
    features = features_of(train.calls)
    weights = np.ones(len(train.calls))
    tree = fit_tree(train.times, features.values, weights, margin=MARGIN, max_options=variants)
    choices = []
    for row in np.array([read(meaning, test.calls) for meaning in features.meanings]).T:
        node = tree
        while isinstance(node, Cut):
            node = node.below if row[node.feature] <= node.threshold else node.above
        choices.append(node)
    return choices, tree


def leaves(node: Cut | int) -> list[int]:
    return leaves(node.below) + leaves(node.above) if isinstance(node, Cut) else [node]


def cross_validate(train: Problems, variants: int, folds: int = 5) -> float:
    """Uses train alone, so that the fitting can be improved without looking at the test problems."""
    fold = np.random.default_rng(0).integers(folds, size=len(train.calls))
    choices = np.zeros(len(fold), dtype=int)
    for held in range(folds):
        choices[fold == held] = dispatch(train.take(fold != held), train.take(fold == held), variants)[0]
    return train.slowdown(list(choices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with matmul_shapes_{a100,h100}.csv.gz")
    parser.add_argument("--cross-validate", action="store_true", help="score on folds of train instead")
    arguments = parser.parse_args()
    for gpu in ("a100", "h100"):
        path = arguments.data / f"matmul_shapes_{gpu}.csv.gz"
        if not path.is_file():
            parser.error(f"{path} does not exist")
        train, test = load(path)
        if arguments.cross_validate:
            print(f"{gpu}: 4 variants, five folds of train: {cross_validate(train, 4):.3f}x the best")
            continue
        print(f"{gpu}: {len(train.calls)} train and {len(test.calls)} test problems")
        for variants in range(1, 5):
            start = time.process_time()
            choices, tree = dispatch(train, test, variants)
            seconds = time.process_time() - start
            print(
                f"  {len(set(leaves(tree)))} variants, {len(leaves(tree)):2} leaves: "
                f"{test.slowdown(choices):.3f}x the best ({seconds:.1f} s of CPU to fit)"
            )


if __name__ == "__main__":
    main()
