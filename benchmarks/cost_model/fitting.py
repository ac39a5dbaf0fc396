"""Least squares on the logarithms of times, with each constant pulled towards its first guess."""

from collections.abc import Sequence
from dataclasses import astuple, fields

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model.metrics import Times, groups, recorded
from benchmarks.cost_model.points import Point, estimate_ms
from teco.hardware.calibration import Constants
from teco.hardware.gpus import GPUS, Gpu

_PULL = 0.03  # halving or doubling a constant costs as much as an error of 2% on every point
_OUTLIER = 0.2  # beyond this logarithm of the error, a point counts less and less
_LEVEL_WEIGHT = 0.3  # of a matmul problem's overall level, against the differences between its configs
_SHORT_MS, _SHORT_WEIGHT = 0.05, 0.5
_RANGE = 4.0  # no constant strays further from the physical guess


def fit(start: Constants, gpu: Gpu, matmuls: Sequence[Point], kernels: Sequence[Point] = ()) -> Constants:
    """`gpu` ran the matmuls. The other kernels ran on the GPU of that name, whose memory may be faster."""
    points = [*matmuls, *kernels]
    cards = [gpu] * len(matmuls) + [GPUS.get(gpu.name, gpu)] * len(kernels)
    truth, problems = np.log(recorded(points)), groups(matmuls)
    kernel_weights = np.where(recorded(kernels) < _SHORT_MS, _SHORT_WEIGHT, 1.0) / max(1, len(kernels)) ** 0.5
    first = np.log(astuple(start))

    def residuals(logarithms: Times) -> Times:
        constants = Constants(*np.exp(logarithms).tolist())
        errors = np.log([estimate_ms(*pair, constants) for pair in zip(cards, points, strict=True)]) - truth
        parts = [_PULL * (logarithms - first), _robust(errors[len(matmuls) :]) * kernel_weights]
        for problem in problems:
            # A tuner cares most about the order of the fastest configs.
            weights = np.exp(truth[problem].min() - truth[problem])
            level = np.average(errors[problem], weights=weights**2)
            parts.append(2 * _robust(errors[problem] - level) * weights / len(matmuls) ** 0.5)
            parts.append(_LEVEL_WEIGHT * _robust(np.array([level])) / len(problems) ** 0.5)
        return np.concatenate(parts)

    result = least_squares(residuals, first, bounds=_bounds(), ftol=1e-3, max_nfev=25)
    return Constants(*(float(f"{value:.3g}") for value in np.exp(result.x)))


def _robust(errors: Times) -> Times:
    """Residuals whose squares are the Cauchy loss."""
    return np.sign(errors) * _OUTLIER * np.sqrt(np.log1p((errors / _OUTLIER) ** 2))


def _bounds() -> tuple[Times, Times]:
    """No share exceeds 1, and no smooth maximum exceeds the sum."""
    lower, upper = [], []
    for field in fields(Constants):
        lower.append(max(field.default / _RANGE, 1.0 if field.name.endswith("overlap") else 0.0))
        upper.append(1.0 if field.name.endswith(("efficiency", "usable")) else field.default * _RANGE)
    return np.log(lower), np.log(upper)
