import math
from dataclasses import dataclass

import numpy as np

from teco.tools.tuner.prior import Array

NOISE = 0.02  # two times closer than this are taken for equal
_OCTAVES = 2.0  # how far a knob moves before the prior's error is a different one
_SLOPE = 0.3  # the prior may exaggerate or understate all differences alike
_AMPLITUDES = (0.08, 0.16, 0.32)  # how wrong the prior is otherwise; the trials choose among these
_LEAST_IMPORTANCE = 0.02
_SLOW_NOISE = 0.15  # why a very slow config is slow says little about the fast ones


@dataclass(frozen=True)
class Points:
    features: Array  # in octaves
    prior: Array
    importance: Array | None = None  # of each feature, up to 1: a short launch's knobs can change little

    def __getitem__(self, index: object) -> "Points":
        return Points(self.features[index], self.prior[index], self.importance)  # type: ignore[call-overload]


class Surrogate:
    """A Gaussian process over the logarithms of some configs' times: the prior, corrected by the trials so far."""

    def __init__(self, seen: Points, log_times: Array, candidates: Points) -> None:
        self._candidates, self.best = candidates, float(log_times.min())
        self._centre = float(seen.prior[log_times.argmin()])
        residuals = log_times - self.best - (seen.prior - self._centre)
        noise = np.diag((NOISE / 2 + _SLOW_NOISE * (log_times - self.best)) ** 2)

        def misfit(amplitude: float) -> float:
            covariance = self._covariance(seen, seen, amplitude) + noise
            return float(residuals @ np.linalg.solve(covariance, residuals) + np.linalg.slogdet(covariance)[1])

        # With few trials the likelihood is flat, and the middle amplitude stands.
        middle = _AMPLITUDES[1]
        self._amplitude = min(_AMPLITUDES, key=lambda amplitude: misfit(amplitude) + 2 * (amplitude != middle))
        root = np.linalg.cholesky(self._covariance(seen, seen, self._amplitude) + noise)
        inverse = np.linalg.inv(root)
        self._explained = inverse @ self._covariance(seen, candidates, self._amplitude)
        self.mean = self.best + candidates.prior - self._centre + self._explained.T @ (inverse @ residuals)
        own = 1 + (_SLOPE * self._prior_offset(candidates)) ** 2 + self._amplitude**2
        self._variance = own - (self._explained**2).sum(axis=0)

    def expected_gain(self) -> Array:
        spread = np.sqrt(np.maximum(self._variance, 1e-8))
        z = (self.best - self.mean) / spread
        # z Phi(z) + phi(z), by a softplus that is close to it and keeps its order far into the tail.
        return np.asarray(spread * np.logaddexp(0, 1.7 * z - 0.3 * np.minimum(z, 0) ** 2) / 1.7)

    def assume_tried(self, index: int) -> None:
        """Takes a candidate to be as fast as expected, so that the next of a batch is a different bet."""
        point = self._candidates[index : index + 1]
        shared = (
            self._covariance(point, self._candidates, self._amplitude)[0] - self._explained[:, index] @ self._explained
        )
        row = shared / math.sqrt(max(self._variance[index], 0) + (NOISE / 2) ** 2)
        self._explained = np.vstack([self._explained, row])
        self._variance = self._variance - row**2
        self.best = min(self.best, float(self.mean[index]))

    def _prior_offset(self, points: Points) -> Array:
        return np.asarray(np.tanh(points.prior - self._centre))

    def _covariance(self, a: Points, b: Points, amplitude: float) -> Array:
        """A common offset, a common slope, an effect of each feature alone, and one of all together."""
        squares, alone = np.zeros((2, len(a.prior), len(b.prior)))
        count = a.features.shape[1]
        weights = np.ones(count) if a.importance is None else np.maximum(a.importance[:count], _LEAST_IMPORTANCE)
        for x, y, weight in zip(a.features.T / _OCTAVES, b.features.T / _OCTAVES, weights, strict=True):
            square = np.subtract.outer(x, y) ** 2
            squares += weight * square
            alone += weight / (1 + 2 * square)
        distance = np.sqrt(3 * squares)
        local = ((1 + distance) * np.exp(-distance) + alone / weights.sum()) / 2
        return np.asarray(1 + _SLOPE**2 * np.outer(self._prior_offset(a), self._prior_offset(b)) + amplitude**2 * local)
