"""Times, each marked as measured or estimated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Timing = Literal["measured", "estimated"]


class MixedTimingError(TypeError):
    """A measurement and an estimate met in one ratio or average."""


@dataclass(frozen=True)
class Duration:
    ms: float
    timing: Timing

    def __truediv__(self, other: "Duration") -> float:
        common_timing([self, other])
        return self.ms / other.ms


def common_timing(durations: Iterable[Duration]) -> Timing:
    kinds = {duration.timing for duration in durations}
    if len(kinds) != 1:
        raise MixedTimingError(f"expected one kind of time, got {sorted(kinds)}")
    return kinds.pop()


def geometric_mean(values: Sequence[float], weights: Sequence[float] | None = None) -> float:
    """1.0 for no values, which is the speedup of having changed nothing."""
    if not values:
        return 1.0
    weights = weights or [1.0] * len(values)
    total = sum(weight * math.log(value) for value, weight in zip(values, weights, strict=True))
    return math.exp(total / sum(weights))
