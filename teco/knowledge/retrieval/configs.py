"""Predicts which configs to try first on new shapes, from the trials of earlier runs.

Each config's loss against the best is a Gaussian process over shapes. That alone misses the quantisation effects
that decide most comparisons: a tile that overhangs a size, or a last wave of programs that leaves SMs idle.
So all configs also share one linear term in those quantities. Which knob tiles which size is unknown, so
every pairing is a feature, and the fit weighs them. The constants come from cross-validation on the training
half of the shapes tables (docs/experience.md).
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from teco.hardware.gpus import DEFAULT_GPU, GPUS
from teco.knowledge.schema import RunRecord, Shape
from teco.records.run.strategy import Config

Key = frozenset[tuple[str, int]]
Array = NDArray[np.float64]

_NUMERIC_FAMILIES = ("tile_sizes", "warps_and_stages", "fixed_config")  # they leave the code as it is
_LENGTH_SCALE = 8.0  # in doublings of a size
_NOISE = 0.05
_RIDGE = 1.0
_FOREIGN_DISTANCE = 2.0  # added for trials from another GPU or Triton release, times (1 - trust)
_NEIGHBOURS = 300
_CANDIDATES = 48
_PAIRED = 4  # how many sizes, and how many knobs, are tried against each other


@dataclass(frozen=True)
class ConfigHistory:
    """The time of each config that was tried for one kernel on one shape, GPU and Triton release."""

    shape: Shape
    sm_count: int
    trust: float
    ms: dict[Key, float] = field(default_factory=dict)  # infinite for a config that failed

    def losses(self) -> dict[Key, float]:
        """The share of its time that each config wastes: 0 for the best, and 1 for a failure."""
        best = min(self.ms.values())
        return {key: 1 - best / ms for key, ms in self.ms.items()}


def sm_count(gpu: str) -> int:
    return GPUS.get(gpu, DEFAULT_GPU).sm_count


def observe(runs: Sequence[tuple[RunRecord, float]]) -> list[ConfigHistory]:
    """Pools the trials of runs of one kind of timing, each with its trust. A repeated trial keeps its first time."""
    pooled: dict[object, ConfigHistory] = {}
    for run, trust in runs:
        correct = [each for each in run.attempts if each.trials and each.outcome in ("won", "no_gain")]
        numeric = [each for each in correct if each.strategy.family in _NUMERIC_FAMILIES]
        for attempt in numeric or correct:
            code = run.fingerprint if numeric else (run.run_id, attempt.strategy.name)
            trials = [(frozenset(each.config.items()), each.times) for each in attempt.trials]
            for index, case in enumerate(run.cases):
                parts = (frozenset(part.items()) for part in vars(case.shape).values())
                identity = (code, run.gpu, run.triton_version, *parts)
                seen = pooled.setdefault(identity, ConfigHistory(case.shape, sm_count(run.gpu), trust))
                for key, times in trials:
                    time = times[index] if times else None
                    seen.ms.setdefault(key, time.ms if time else np.inf)
    return [each for each in pooled.values() if min(each.ms.values()) < np.inf]


def rank_configs(seen: Sequence[ConfigHistory], shapes: Sequence[Shape], sms: int, count: int) -> list[Config]:
    """The best on average, then whichever adds most on the shapes that the earlier ones serve badly."""
    if not seen or not shapes:
        return []
    neighbourhoods = [_Neighbourhood(seen, shape) for shape in shapes]
    candidates = _candidates(neighbourhoods)
    if not candidates:
        return []
    losses = np.array([near.predict(candidates, sms) for near in neighbourhoods])
    served = np.full((len(shapes), 1), np.inf)
    chosen: list[int] = []
    while len(chosen) < min(count, len(candidates)):
        order = np.lexsort((losses.mean(axis=0), np.minimum(losses, served).mean(axis=0).round(9)))
        chosen.append(next(int(column) for column in order if column not in chosen))
        served = np.minimum(served, losses[:, chosen[-1:]])
    return [dict(sorted(candidates[column])) for column in chosen]


def _describe(shape: Shape, like: Shape) -> tuple[dict[str, float], dict[int, object]]:
    """Sizes and layouts. Tensors are matched by name if they can be, and else by position."""
    paths = like.strides if like.strides.keys() == shape.strides.keys() else shape.strides
    positions = {path: position for position, path in enumerate(paths)}
    sizes = {}
    for name, size in shape.sizes.items():
        path, _, axis = name.partition(".shape")
        sizes[f"{positions.get(path, path)}{axis}"] = float(min(max(size, 1), 2**53))
    layouts: dict[int, object] = {
        positions[path]: (shape.dtypes.get(path), [stride == 1 for stride in strides])
        for path, strides in shape.strides.items()
    }
    return sizes, layouts


class _Neighbourhood:
    """The observations nearest to one shape. That shape itself is the last row of each array."""

    def __init__(self, seen: Sequence[ConfigHistory], shape: Shape) -> None:
        rows = [_describe(each, shape) for each in (*(each.shape for each in seen), shape)]
        own_sizes, own_layouts = rows[-1]
        sizes = np.array([[each.get(name, size) for name, size in own_sizes.items()] for each, _ in rows])
        sizes = np.unique(sizes, axis=1) if own_sizes else sizes  # most sizes occur in several tensors
        other_layout = [[each.get(name) != own for name, own in own_layouts.items()] for _, each in rows]
        foreign = [[_FOREIGN_DISTANCE * (1 - each.trust)] for each in seen] + [[0.0]]
        points = np.hstack([np.log2(sizes), sizes % 16 == 0, other_layout, foreign])
        nearest = np.argsort(np.square(points[:-1] - points[-1]).sum(axis=1), kind="stable")[:_NEIGHBOURS]
        self.seen = [seen[row] for row in nearest]
        self.losses = [each.losses() for each in self.seen]
        self.points, self.sizes = points[[*nearest, -1]], sizes[[*nearest, -1]]

    def predict(self, candidates: Sequence[Key], sms: int) -> Array:
        losses = np.array([[each.get(key, np.nan) for key in candidates] for each in self.losses])
        known = ~np.isnan(losses)
        # A config that was seldom tried is drawn toward the typical trial, not toward the best.
        typical = np.mean([sum(each.values()) / len(each) for each in self.losses])
        sm_counts = np.array([*(each.sm_count for each in self.seen), sms])
        features = _quantisation_features(self.sizes, candidates, sm_counts)
        covariance = self._covariance()

        columns_by_rows = defaultdict(list)
        for column in range(len(candidates)):
            columns_by_rows[tuple(np.flatnonzero(known[:, column]))].append(column)
        width = features.shape[-1]
        gram, moment = _RIDGE * np.eye(width), np.zeros(width)
        smooth, unexplained = np.full(len(candidates), typical), np.zeros((len(candidates), width))
        for rows, columns in columns_by_rows.items():
            if not rows:
                continue
            precision = np.linalg.inv(covariance[np.ix_(rows, rows)] + _NOISE * np.eye(len(rows)))
            weights = covariance[-1, rows] @ precision
            offsets, terms = losses[np.ix_(rows, columns)] - typical, features[np.ix_(rows, columns)]
            flat = (len(rows) * len(columns), width)
            whitened = np.tensordot(precision, terms, axes=1).reshape(flat)
            gram += whitened.T @ terms.reshape(flat)
            moment += whitened.T @ offsets.ravel()
            smooth[columns] += weights @ offsets
            unexplained[columns] = features[-1, columns] - np.tensordot(weights, terms, axes=1)
        return np.asarray(smooth + unexplained @ np.linalg.solve(gram, moment))

    def _covariance(self) -> Array:
        squares = np.square(self.points).sum(axis=1)
        distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * self.points @ self.points.T, 0))
        return np.asarray(1 + np.exp(-distances / _LENGTH_SCALE))


def _candidates(neighbourhoods: Sequence[_Neighbourhood]) -> list[Key]:
    """The configs that did well near any of the shapes."""
    scores: dict[Key, float] = defaultdict(float)
    for near in neighbourhoods:
        for rank, losses in enumerate(near.losses):
            closeness = 1 / (1 + rank / _NEIGHBOURS)
            for key, loss in losses.items():
                scores[key] = max(scores[key], (1 - loss) * closeness)
    return sorted((key for key in scores if key and scores[key]), key=lambda key: -scores[key])[:_CANDIDATES]


def _quantisation_features(sizes: Array, candidates: Sequence[Key], sms: Array) -> Array:
    """By shape, config and pairing: the logarithm of what rounding up to whole tiles or waves would cost."""
    configs = [dict(key) for key in candidates]
    names = sorted({name for config in configs for name in config if not name.endswith(("_warps", "_stages"))})
    knobs = [np.array([min(max(each.get(name, 1), 1), 2**53) for each in configs], float) for name in names]
    knobs = sorted(knobs, key=lambda values: -np.log2(values).std())[:_PAIRED]
    lengths = sorted(sizes.T, key=lambda values: -np.log2(values).std())[:_PAIRED]
    exact = {
        (size, knob): length[:, None] / values
        for size, length in enumerate(lengths)
        for knob, values in enumerate(knobs)
    }

    def terms() -> Iterator[Array]:
        yield from (np.log(np.ceil(tiles) / tiles) for tiles in exact.values())
        for one, other in itertools.combinations(exact, 2):
            if one[0] != other[0] and one[1] != other[1]:
                for resident in (1, 2):  # programs on an SM at once
                    waves = np.ceil(exact[one]) * np.ceil(exact[other]) / (resident * sms[:, None])
                    yield np.log(np.ceil(waves) / waves)

    features = np.stack(list(terms()), axis=-1) if exact else np.zeros((len(sizes), len(candidates), 0))
    return np.asarray(features - features.mean(axis=1, keepdims=True))
