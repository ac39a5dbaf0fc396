"""The sizes that a guard and a regime admit together, and the extremes among them."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence

from teco.dispatch.conditions import (
    AnyOf,
    CallProperties,
    Condition,
    Declared,
    Equal,
    MultipleOf,
    PowerOfTwo,
    Question,
    Same,
    Within,
)

Point = tuple[int, ...]  # a value for each of a region's free sizes
Answers = Sequence[tuple[Question, bool]]

_ALIGNMENT = 16  # Triton specialises on multiples of this, and pipelining often needs them
_NARROW = 32  # sizes that never exceed this count batches or heads
_MOST_FACTORS = 3  # of a product that is made as large as it can be


class SizeRegion:
    """The sizes that one call may take, while its dtypes, layouts and options stay as they are."""

    def __init__(self, facts: CallProperties, conditions: Sequence[Condition], answers: Answers = ()) -> None:
        self._facts = facts
        on_sizes = Within | MultipleOf | PowerOfTwo | Equal | Declared | AnyOf
        self._tests = [*answers, *((each, True) for each in conditions if isinstance(each, on_sizes))]
        self._ties = _ties(facts, conditions)
        ranges = {
            each.size[0]: each.max
            for each in conditions
            if isinstance(each, Within) and each.min is not None and each.max is not None and each.min < each.max
        }
        # Small ranges come first, so that a long size does not leave them at their lowest.
        self._limits = {size: ranges[size] for size in sorted(ranges, key=ranges.__getitem__) if size not in self._ties}
        divisors = [each.divisor for each, _ in self._tests if isinstance(each, MultipleOf)]
        common = math.lcm(*divisors, *(divisor for _, _, divisor in self._ties.values()))
        self._units = sorted({1, common // (common & -common)})
        self._known: dict[Point, bool] = {}

    def point_of(self, facts: CallProperties) -> Point:
        return tuple(facts.sizes[size] for size in self._limits)

    def sizes_at(self, point: Point) -> dict[str, int]:
        sizes = self._facts.sizes | dict(zip(self._limits, point, strict=True))

        def count_elements() -> None:
            for path, meta in self._facts.tensors.items():
                sizes[f"{path}.numel()"] = math.prod(sizes[f"{path}.shape[{axis}]"] for axis in range(len(meta.shape)))

        for size, (source, factor, divisor) in self._ties.items():
            if source.endswith(".numel()"):
                count_elements()
            sizes[size] = sizes[source] * factor // divisor
        count_elements()
        return sizes

    def holds(self, point: Point) -> bool:
        if point not in self._known:
            facts = copy.copy(self._facts)
            facts.sizes = self.sizes_at(point)
            self._known[point] = all(test.holds(facts) == answer for test, answer in self._tests)
        return self._known[point]

    def largest(self, start: Point, *, aligned: bool) -> list[Point]:
        """The points at which no size can grow: one for each size, and each product of sizes, that goes first."""
        axes = range(len(start))
        firsts = (chosen for count in range(_MOST_FACTORS + 1) for chosen in itertools.combinations(axes, count))
        return list(dict.fromkeys(self._pushed(start, first, aligned=aligned) for first in firsts))

    def with_one_smallest(self, start: Point) -> Iterator[Point]:
        """Host code may pick larger tiles for a small size, and Triton compiles separately for a size of 1."""
        for axis in range(len(start)):
            yield self._pushed(start, (), aligned=True, held=axis)

    def ragged(self, point: Point) -> Point:
        """With each size that may be odd just under its multiple of 16."""
        for axis, value in enumerate(point):
            if value % _ALIGNMENT == 0 and self.holds(lower := moved(point, axis, value - 1)):
                point = lower
        return point

    def _pushed(self, point: Point, first: Sequence[int], *, aligned: bool, held: int | None = None) -> Point:
        rest = [axis for axis in range(len(point)) if axis not in (*first, held)]
        lowered = [axis for axis in (held, *rest) if axis is not None]
        # In a regime above a threshold, one size can shrink further only once another has grown.
        for down, up in (([*lowered, *first], first), (lowered, [*first, *rest])):
            for axis in down:
                point = self._lowest(point, axis, aligned=aligned and axis != held)
            for axis in up:
                point = self._highest(point, axis, aligned=aligned)
        if held is not None:
            point = self._lowest(point, held, aligned=False)
        return point

    def _lowest(self, point: Point, axis: int, *, aligned: bool) -> Point:
        for step in self._steps(axis, 1):
            if self.holds(lower := moved(point, axis, (point[axis] - 1) // step * step)):
                point = lower
        rounded = moved(point, axis, -(-point[axis] // _ALIGNMENT) * _ALIGNMENT)
        return rounded if aligned and self._is_wide(axis) and self.holds(rounded) else point

    def _highest(self, point: Point, axis: int, *, aligned: bool) -> Point:
        for finest in (_ALIGNMENT, 1):
            for step in self._steps(axis, finest):
                if self.holds(higher := moved(point, axis, (point[axis] // step + 1) * step)):
                    point = higher
            if aligned and self._is_wide(axis) and point[axis] and point[axis] % _ALIGNMENT == 0:
                break
        return point

    def _steps(self, axis: int, finest: int) -> list[int]:
        """Moving to the next multiple of each in turn is a bisection that also meets rules of divisibility."""
        bits = range(max(abs(self._limit(axis)), 2 * _ALIGNMENT).bit_length(), finest.bit_length() - 2, -1)
        return [unit << bit for bit in bits for unit in self._units]

    def _is_wide(self, axis: int) -> bool:
        return self._limit(axis) > _NARROW

    def _limit(self, axis: int) -> int:
        return list(self._limits.values())[axis]


def moved(point: Point, axis: int, value: int) -> Point:
    return (*point[:axis], value, *point[axis + 1 :])


def _ties(facts: CallProperties, conditions: Sequence[Condition]) -> dict[str, tuple[str, int, int]]:
    """Each size that follows an earlier one, with that one, a factor and a divisor. Sources come first."""
    order = sorted(facts.sizes, key=lambda size: size in facts.kinds)  # as guards go: axes, element counts, integers
    ties = {}
    for each in conditions:
        if isinstance(each, Equal) and order.index(each.size) > order.index(each.other):
            ties[each.size] = (each.other, each.factor, 1)
        elif isinstance(each, Equal):
            ties[each.other] = (each.size, 1, each.factor)
        elif isinstance(each, Same) and each.term.aspect == "shape":
            for axis in range(len(facts.tensors[each.term.path].shape)):
                ties[f"{each.term.path}.shape[{axis}]"] = (f"{each.other.path}.shape[{axis}]", 1, 1)
    return {size: ties[size] for size in order if size in ties}
