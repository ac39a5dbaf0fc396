"""Learns from stored trials where the tuner's prior is wrong, in terms that carry over between kernels.

Knobs have other names and meanings in each kernel, so a config is described by its ConfigTraits instead. A ridge
regression gives each trait a smooth effect on the logarithm of the time, for kernels with dots and without. Its
constants were chosen by leaving out one kernel at a time, on the starter kernels and TritonBench-G's even half.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from teco.knowledge.schema import RunRecord
from teco.records.run.strategy import ConfigTraits

Array = NDArray[np.float64]

# For each trait, the centres of its bumps and their width.
_BUMPS = {
    "log_elements_per_thread": ((0, 2, 4, 5, 6, 7), 1.3),
    "log_resident_warps": ((1, 3, 4, 5, 6), 1.2),
    "log_warps": ((0, 1, 2, 3, 5), 1.0),
    "stages": ((1, 2, 3, 5, 8), 1.2),
    "shared_share": ((0, 0.25, 0.5, 0.75, 1), 0.2),
    "log_programs_per_sm": ((-4, -1, 1, 4, 7, 10), 2.2),
    "log_trips": ((0, 3, 6, 9), 2.5),
}
WIDTH = 2 * sum(len(centres) for centres, _ in _BUMPS.values())
_RIDGE = 3.0
_SLOWEST = math.log(3)  # a config that fails counts as this much slower than the best, and none as more
_FOCUS = 1.5  # how much more the errors among fast configs count
_KERNEL_WEIGHT = 6.0  # shared among a run's cases and steps
_LARGEST_TRAIT = 1000
_FEWEST_CONFIGS, _FEWEST_KERNELS = 3, 3


def features(traits: Array) -> Array:
    """`traits` has a row for each config, and a column for each field of ConfigTraits."""
    column = dict(zip(ConfigTraits._fields, traits.T, strict=True))
    distances = [
        np.subtract.outer(np.clip(column[name], centres[0], centres[-1]), centres) / width
        for name, (centres, width) in _BUMPS.items()
    ]
    bumps, has_dots = np.exp(-np.square(np.hstack(distances))), column["has_dots"][:, None]
    return np.hstack([bumps * has_dots, bumps * (1 - has_dots)])


def fit_correction(runs: Sequence[RunRecord]) -> tuple[float, ...]:
    """The weights of `features`, or none if the runs are too few. They must be of one kind of timing."""
    kernels = [groups for run in runs if (groups := list(_comparisons(run)))]
    if len(kernels) < _FEWEST_KERNELS:
        return ()
    gram, moment = _RIDGE * np.eye(WIDTH), np.zeros(WIDTH)
    for groups in kernels:
        for traits, log_times in groups:
            prior = traits[:, ConfigTraits._fields.index("log_cycles")]
            expected, seen = (np.minimum(each - each.min(), _SLOWEST) for each in (prior, log_times))
            weights = np.exp(-_FOCUS * np.minimum(expected, seen)) * _KERNEL_WEIGHT / len(groups)
            # Only differences between the configs of one code on one case say anything.
            terms, errors = (each - np.average(each, 0, weights) for each in (features(traits), seen - expected))
            gram += terms.T @ (terms * weights[:, None])
            moment += terms.T @ (errors * weights)
    return tuple(np.linalg.solve(gram, moment).round(4).tolist())


def _comparisons(run: RunRecord) -> Iterator[tuple[Array, Array]]:
    for attempt in run.counted:
        trials = [each for each in (attempt.start, *attempt.trials) if each and len(each.traits) == len(run.cases)]
        for case in range(len(run.cases)):
            known = [each for each in trials if len(each.traits[case]) == len(ConfigTraits._fields)]
            times = [each.times[case] if each.times else None for each in known]
            traits = np.array([each.traits[case] for each in known])
            if len(known) >= _FEWEST_CONFIGS and any(times) and (np.abs(traits) < _LARGEST_TRAIT).all():
                yield traits, np.log([time.ms if time else math.inf for time in times])
