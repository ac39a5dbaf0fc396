"""Learns how a case may be resized, by dry runs of the original, and picks sizes that a CPU can check."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from teco.records.calls import Call
from teco.records.domain import Domain, SizeRule
from teco.records.jobs.probe import Inputs, Observation, Probe
from teco.records.workload import Case, TimedCase

Sizes = dict[str, int]
DryRun = Callable[[Sequence[Probe]], list[Observation]]

_FLOORS = (3, 16, 32, 64, 128, 256)  # a size that works at 3 is taken to be free: any value will do
# For PyTorch code. A convolution or a pool takes any length from some length on, and a group norm some multiples.
_SHORTEST, _TORCH_FLOORS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128), (4, 8, *_FLOORS[1:])
_LONGEST_STEP = 4  # of a window, as far as small calls make room for it
_NARROW = 32  # sizes that never exceed this count batches or heads
_SEVERAL_BLOCKS = 256
_ROW_EFFORT = 64
_ENOUGH_VALUES = 256
# By the budget of elements. Only a kernel whose blocks are nearly all masked runs more, at about 20 ns each.
_MOST_LANES = {2**16: 2**23, 2**18: 3 * 2**25, math.inf: 2**28}
_FEW_BLOCKS = 3


@dataclass(frozen=True)
class SizeModel:
    """How to resize a group of cases that differ only in their sizes."""

    base: TimedCase
    members: tuple[Sizes, ...]
    floors: Sizes  # the smallest value tried at which the original still runs
    followers: dict[str, tuple[str, ...]]  # size -> the keys of Call.sizes() that change with it
    origins: tuple[Case, ...] = ()  # of the members, in their order
    guessed: bool = False  # the calls were recorded, so resizing them is a guess
    shortest: Sizes = dataclasses.field(default_factory=dict)  # of free sizes, where that has been tried
    by_floats: bool = False  # calls with other floats are another group, as Inductor compiles them in
    lanes: int = 0  # that the original runs on the base
    # For each size that the lanes grow with: the value from which on they are taken to be proportional to it.
    lanes_grow_from: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def describes(self, call: Call) -> bool:
        return _signature(call, self.by_floats) == _signature(self.base.call, self.by_floats)

    def refits_indices(self) -> bool:
        return self.guessed and any(m.dtype in ("int32", "int64") for m in self.base.call.tensors().values())

    def varying(self) -> set[str]:
        """The keys of Call.sizes() that change with any of its sizes."""
        return {key for keys in self.followers.values() for key in keys}

    def largest(self, name: str) -> int:
        return max(member[name] for member in self.members)

    def is_free(self, name: str) -> bool:
        return self.floors[name] <= _FLOORS[0]

    def least(self, name: str) -> int:
        """The lowest value that the original may take."""
        shortest = self.shortest.get(name, 1)
        return self.floors[name] if not self.is_free(name) else shortest if shortest > _SHORTEST[0] else 1

    def wide(self) -> list[str]:
        """The sizes that kernels tile, largest first."""
        return sorted((name for name in self.floors if self.largest(name) > _NARROW), key=self.largest, reverse=True)

    def case(self, sizes: Sizes) -> Case:
        label = ", ".join(f"{name}={value}" for name, value in sizes.items())
        return dataclasses.replace(self.base.case, label=label or self.base.case.label, sizes=sizes)

    def resized(self, origin: Case, sizes: Sizes) -> Case:
        """A recorded call has values and options of its own, which the group's base would replace."""
        case = self.case(sizes)
        is_alike = sizes.keys() == origin.sizes.keys()
        return dataclasses.replace(origin, label=case.label, sizes=sizes) if is_alike else case

    def predict(self, key: str, sizes: Mapping[str, int]) -> float:
        """What an entry of Call.sizes() becomes, assuming that it is proportional to the sizes it follows."""
        ratios = (sizes[name] / self.base.case.sizes[name] for name in sizes if key in self.followers[name])
        return self.base.call.sizes()[key] * math.prod(ratios)

    def tensor_elements(self, sizes: Mapping[str, int]) -> list[float]:
        return [
            math.prod(self.predict(f"{path}.shape[{axis}]", sizes) for axis in range(len(meta.shape)))
            for path, meta in self.base.call.tensors().items()
        ]

    def elements(self, sizes: Mapping[str, int]) -> float:
        return sum(self.tensor_elements(sizes))

    def effort(self, sizes: Mapping[str, int]) -> float:
        """Elements, or more for many short rows: a kernel pays for a whole block however short the row is."""
        rows = [
            math.prod(self.predict(f"{path}.shape[{axis}]", sizes) for axis in range(len(meta.shape) - 1))
            for path, meta in self.base.call.tensors().items()
        ]
        return max(self.elements(sizes), _ROW_EFFORT * max(rows, default=0))

    def fits(self, sizes: Sizes, budget: int) -> bool:
        return self.effort(sizes) <= budget and not self._has_too_many_lanes(sizes, budget)

    def _has_too_many_lanes(self, sizes: Sizes, budget: float) -> bool:
        ratios = (max(sizes[name], least) / self.base.case.sizes[name] for name, least in self.lanes_grow_from.items())
        return self.lanes * math.prod(ratios) > next(
            most for elements, most in _MOST_LANES.items() if budget <= elements
        )

    def minimal(self) -> Sizes:
        """Small in every size, and unequal where it can be, so that swapped sizes show."""
        small = iter([2, 3] * len(self.floors))

        def with_room(least: int, places: int) -> int:
            """A window that fits only once would leave one value of each row, which a norm refuses."""
            return least + min(least, _LONGEST_STEP) * (places - 1)

        return {
            name: with_room(self.least(name), next(small)) if self.is_free(name) else floor
            for name, floor in self.floors.items()
        }

    def shrunk(self, sizes: Sizes, budget: int, keep: Sequence[str] = (), *, is_longest: bool = False) -> Sizes:
        """Within `budget` elements if possible. Halving keeps divisibility, and long sizes go last.

        The one longest call of a size may take the most lanes, as a persistent kernel's faults need many rows.
        """
        sizes, minimal = dict(sizes), self.minimal()
        names = [name for name in sizes if name not in keep]
        stages = (
            {name: max(minimal[name], _SEVERAL_BLOCKS) for name in names},
            {name: minimal[name] for name in names if self.largest(name) <= _NARROW},
            {name: minimal[name] for name in names},
        )

        def halve(lowest: Sizes, is_too_large: Callable[[], bool]) -> None:
            while is_too_large() and (above := [name for name in lowest if sizes[name] > lowest[name]]):
                name = max(above, key=sizes.__getitem__)
                half = sizes[name] // 2 | sizes[name] % 2  # odd stays odd
                sizes[name] = max(lowest[name], half if self.is_free(name) else half - half % self.floors[name])

        for lowest in stages:
            halve(lowest, lambda: self.effort(sizes) > budget)
        growing = {name: least for name, least in self.lanes_grow_from.items() if name in names and self.is_free(name)}
        fewest = {name: round(_FEW_BLOCKS * least) for name, least in growing.items()}
        halve(fewest, lambda: self._has_too_many_lanes(sizes, math.inf if is_longest else budget))
        return sizes

    def stretched(self, name: str, value: int, budget: int, *, is_longest: bool = False) -> Sizes:
        """Minimal but for one size, which is as near to `value` as the budget allows."""
        others = [other for other in self.floors if other != name]
        return self.shrunk(self.minimal() | {name: value}, budget, keep=others, is_longest=is_longest)

    def driver_of(self, key: str) -> str | None:
        return next((name for name in [*self.wide(), *self.floors] if key in self.followers[name]), None)

    def with_value(self, sizes: Sizes, key: str, value: int) -> Sizes:
        """Sizes at which an entry of Call.sizes() has the given value, as far as one size can arrange it."""
        name = self.driver_of(key)
        if name is None:
            return sizes
        return sizes | {name: max(1, round(sizes[name] * value / self.predict(key, sizes)))}

    def inside(self, sizes: Sizes, domain: Domain, budget: int) -> Sizes:
        moved = dict(sizes)
        for rule in domain.sizes:
            if rule.size in self.base.call.sizes():
                moved = self.with_value(moved, rule.size, _nearest(rule, round(self.predict(rule.size, moved))))
        pinned = [name for rule in domain.sizes if (name := self.driver_of(rule.size))]
        return sizes if moved == sizes else self.shrunk(moved, budget, keep=pinned)


def learn_sizes(
    cases: Sequence[TimedCase], dry_run: DryRun, *, guessed: bool = False, in_torch: bool = False
) -> list[SizeModel]:
    """One model per group of cases with the same dtypes, layouts and options, in order of appearance."""
    groups: dict[tuple[object, ...], list[TimedCase]] = {}
    for case in cases:
        groups.setdefault((*_signature(case.call, in_torch), *(case.case.sizes if guessed else ())), []).append(case)
    # The floors are looked for below the base's sizes, so one at which the original goes wrong would be kept.
    as_given = dry_run([Probe(Inputs(item.case), dry=True) for item in cases])
    clean = [item for item, each in zip(cases, as_given, strict=True) if runs_cleanly(each)]
    bases = [max(group, key=lambda item: (item in clean, _rank_as_base(item))) for group in groups.values()]
    floors: list[Sizes] = [{} for _ in bases]
    followers: list[dict[str, tuple[str, ...]]] = [dict.fromkeys(base.case.sizes, ()) for base in bases]
    shortest: list[Sizes] = [{} for _ in bases]
    lanes = [as_given[cases.index(base)].conduct.lanes for base in bases]
    lanes_grow_from: list[dict[str, float]] = [{} for _ in bases]

    def running_at(floor: int, *others: int) -> list[tuple[int, str]]:
        """Of the sizes that have no floor yet, each with the index of its group."""
        sizes = [
            (index, name)
            for index, base in enumerate(bases)
            for name, value in base.case.sizes.items()
            if name not in floors[index] and (floor < value or floor <= _FLOORS[0])
        ]
        tries = [(size, _changed(bases[size[0]].case, size[1], n)) for size in sizes for n in (floor, *others)]
        failed = set()
        for ((index, name), case), seen in zip(
            tries, dry_run([Probe(Inputs(c), dry=True) for _, c in tries]), strict=True
        ):
            if seen.call:
                before, after = bases[index].call.sizes(), seen.call.sizes()
                followers[index][name] = tuple(key for key in before if after.get(key) != before[key])
            if not runs_cleanly(seen):
                failed.add((index, name))
            elif seen.conduct.lanes < lanes[index] and bases[index].case.sizes[name]:
                least = bases[index].case.sizes[name] * seen.conduct.lanes / lanes[index]
                lanes_grow_from[index][name] = max(least, case.sizes[name])
        return [size for size in sizes if size not in failed]

    for length in _SHORTEST if in_torch else ():
        for index, name in running_at(length, length + 1):
            floors[index][name], shortest[index][name] = _FLOORS[0], length
    for floor in _TORCH_FLOORS if in_torch else _FLOORS:
        for index, name in running_at(floor):
            floors[index][name] = floor
    return [
        SizeModel(
            base,
            tuple(sizes_like(base.case, member) for member in group),
            {name: found.get(name, value) for name, value in base.case.sizes.items()},
            followers[index],
            tuple(member.case for member in group),
            guessed,
            shortest[index],
            in_torch,
            lanes[index],
            lanes_grow_from[index],
        )
        for index, (base, group, found) in enumerate(zip(bases, groups.values(), floors, strict=True))
    ]


def _rank_as_base(item: TimedCase) -> tuple[int, bool, int]:
    """In recorded calls, equal sizes are one size, and a few hand-picked values would fill every larger tensor."""
    elements = total_elements(item.call)
    return len(item.case.sizes), elements >= _ENOUGH_VALUES, -elements


def runs_cleanly(seen: Observation) -> bool:
    return seen.fault is None and not seen.hazards and seen.conduct.does_work


def total_elements(call: Call) -> int:
    return sum(meta.numel for meta in call.tensors().values())


def needs_gradients(call: Call) -> bool:
    return any(meta.requires_grad for meta in call.tensors().values())


def _changed(case: Case, name: str, value: int) -> Case:
    # Another odd value where the size already has this one: only a change shows what follows it.
    return dataclasses.replace(case, sizes=case.sizes | {name: value + 2 * (case.sizes[name] == value)})


def sizes_like(base: Case, member: TimedCase) -> Sizes:
    known = member.call.sizes() | member.case.sizes
    return {name: known.get(name, value) for name, value in base.sizes.items()}


def _signature(call: Call, by_floats: bool) -> tuple[object, ...]:
    """All of a call but its sizes and numbers."""
    numbers = (int,) if by_floats else (int, float)
    return tuple(
        (item.path, meta.dtype, len(meta.shape), meta.contiguous, meta.requires_grad)
        if (meta := item.tensor)
        else (item.path, type(item.value) if type(item.value) in numbers else repr(item.value))
        for item in call.arguments
    )


def _nearest(rule: SizeRule, value: int) -> int:
    step = rule.multiple_of
    value = -(-max(value, rule.min) // step) * step
    return value if rule.max is None else min(value, rule.max // step * step)
