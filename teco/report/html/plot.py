"""The parts of a chart. Positions are percentages, so that a chart takes any width and its text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from teco.records.timing import Timing

_MOST_TICKS = 7
_MARGIN = 0.06  # of an axis, at either end
_STEPS = ((1, 1.2, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))


@dataclass(frozen=True)
class Point:
    x: float
    y: float  # from the bottom
    tip: str = ""
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # CSS classes
    points: tuple[Point | None, ...]  # None breaks the line
    line: bool = True
    dots: bool = True

    @property
    def segments(self) -> list[tuple[Point, Point]]:
        return [(a, b) for a, b in zip(self.points, self.points[1:], strict=False) if a and b and self.line]


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Band:
    start: float
    end: float
    name: str
    style: str


@dataclass(frozen=True)
class Plot:
    timing: Timing
    x_title: str
    y_title: str
    x_ticks: tuple[Tick, ...]
    y_ticks: tuple[Tick, ...]
    series: tuple[Series, ...]
    bands: tuple[Band, ...] = ()


class LogScale:
    def __init__(self, values: Iterable[float]) -> None:
        logs = [math.log10(value) for value in values]
        middle, span = (min(logs) + max(logs)) / 2, max(max(logs) - min(logs), 0.3) / (1 - 2 * _MARGIN)
        self._start, self._span = middle - span / 2, span
        self.low, self.high = 10**self._start, 10 ** (self._start + span)

    def __call__(self, value: float) -> float:
        return round(100 * (math.log10(value) - self._start) / self._span, 2)

    def ticks(self) -> tuple[Tick, ...]:
        decades = range(math.floor(self._start), math.ceil(self._start + self._span) + 1)
        for steps in _STEPS:
            marks = (step * 10**power for power in decades for step in steps)
            values = [value for value in marks if self.low <= value <= self.high]
            if len(values) <= _MOST_TICKS:
                break
        return thinned([Tick(self(value), compact(value)) for value in values])


def slots(count: int) -> list[float]:
    """The middles of equal parts of an axis."""
    return [round(100 * (index + 0.5) / count, 2) for index in range(count)]


def with_shared_labels(points: Iterable[Point]) -> tuple[Point, ...]:
    """Where labels would overlap, the first point takes them all."""
    placed: list[Point] = []
    for point in points:
        for index, old in enumerate(placed):
            if old.label and abs(old.x - point.x) < 3 and abs(old.y - point.y) < 5:
                placed[index] = replace(old, label=f"{old.label},{point.label}")
                point = replace(point, label="")
                break
        placed.append(point)
    return tuple(placed)


def thinned(ticks: list[Tick]) -> tuple[Tick, ...]:
    return tuple(ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1])


def compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= max(size, 10_000):
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"
