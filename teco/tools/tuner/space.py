import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from teco.hardware.gpus import Gpu
from teco.records.profile import CaseProfile, Launch
from teco.records.run.strategy import Config
from teco.tools.knobs import Knob, Knobs
from teco.tools.knobs.footprint import Footprint, footprint
from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import constant, evaluate
from teco.tools.tuner.prior import MAX_REGISTERS, Array, forecast, numbers

Row = tuple[int, ...]
Mask = NDArray[np.bool_]

AS_GIVEN = 0  # leaves a knob as the source has it
_MAX_BLOCK_ELEMENTS = 2**20  # Triton's limit
_MAX_ENUMERATED = 12_000
_SAMPLED = 3_000


@dataclass(frozen=True)
class ConfigEstimates:
    """What is known of some configs on one case before they are compiled."""

    values: Array  # that the kernels would see
    log_cycles: Array
    traits: Array  # logarithms of quantities that drive the time, which similar configs have in common
    fits: Mask
    portable: Array | None = None  # ConfigTraits, which mean the same in other kernels
    # For each knob, and then each trait: its launches' time beside that of the longest, in the source as given.
    importance: Array | None = None


class ConfigSpace:
    """The configs that may still be tried. It narrows as configs turn out wrong or too large."""

    def __init__(self, knobs: Knobs, start: Sequence[CaseProfile], gpu: Gpu, families: frozenset[str] | None) -> None:
        self.knobs, self.start, self.gpu = knobs, start, gpu
        self.choices: list[list[int]] = []
        origin = []
        for knob in knobs.knobs:
            seen = {self._seen(knob, case) for case in range(len(start))} - {None}
            if families is not None and knob.family not in families:
                origin.append(AS_GIVEN)
                self.choices.append([AS_GIVEN])
                continue
            # A value that the source works out from the input is a choice of its own.
            adapts = not knob.autotuner and (len(seen) != 1 or knob.capped or self._given(knob) not in knob.values)
            origin.append(AS_GIVEN if adapts else self._given(knob))
            self.choices.append([AS_GIVEN] * adapts + list(knob.values))
        self.origin: Row = tuple(origin)
        self.tiles = [column for column, knob in enumerate(knobs.knobs) if knob.family == "tile_sizes"]
        self.sound = {self.origin}  # rows whose tile sizes are known to give right answers
        self.entangled = False  # tile sizes that are right alone have been wrong together
        self._listed: Array | None = None
        self._listed_estimates: dict[int, ConfigEstimates] = {}
        self._wrong_tiles: list[Row] = []
        self._too_large: list[tuple[int, Row]] = []
        self._tied: list[tuple[int, int]] = []
        self._kinds_of_launch = [list(_kinds_of_launch(knobs, profile)) for profile in start]

    def config(self, row: Row) -> Config:
        return {knob.name: value for knob, value in zip(self.knobs.knobs, row, strict=True) if value != AS_GIVEN}

    def row(self, config: Config) -> Row:
        wanted = (config.get(knob.name) for knob in self.knobs.knobs)
        columns = zip(wanted, self.choices, self.origin, strict=True)
        return tuple(value if value and value in choices else given for value, choices, given in columns)

    def candidates(self, near: Sequence[Row], random: np.random.Generator, cases: Collection[int] = ()) -> Array:
        """All of a small space. Of a large one, the given rows' neighbours and random changes to them.

        There, a kernel that none of the `cases` launches keeps its numbers.
        """
        if self._listed is None and math.prod(map(len, self.choices)) <= _MAX_ENUMERATED:
            self._listed = np.array(list(itertools.product(*self.choices)), dtype=float)
        if self._listed is not None:
            return self._listed
        rows = np.array(near, dtype=float)[random.integers(len(near), size=_SAMPLED)]
        share = random.uniform(0.1, 0.9, size=_SAMPLED)
        launches = [launch for case in cases or range(len(self.start)) for launch in self.start[case].launches]
        in_use = [any(use.site.made(each) for use in knob.uses for each in launches) for knob in self.knobs.knobs]
        columns = [(column, choices) for column, choices in enumerate(self.choices) if in_use[column]]
        for column, choices in columns:
            changed = random.random(_SAMPLED) < share
            rows[changed, column] = random.choice(choices, _SAMPLED)[changed]
        steps = [
            (*row[:column], value, *row[column + 1 :])
            for row in near
            for column, choices in columns
            for value in choices
        ]
        rows = np.vstack([rows, steps])
        for one, other in self._tied:
            rows[:, other] = rows[:, one]
        return np.unique(rows, axis=0)

    def allowed(self, rows: Array, case: int) -> tuple[Mask, ConfigEstimates]:
        known = self._listed_estimates if rows is self._listed else {}
        estimates = known[case] = known.get(case) or self.outlook(self.values(rows, case), case)
        mask = estimates.fits.copy()
        for column, choices in enumerate(self.choices):
            mask &= np.isin(rows[:, column], choices)
        for wrong in self._wrong_tiles:
            mask &= (rows[:, self.tiles] != np.array(wrong)[self.tiles]).any(axis=1)
        for one, other in self._tied:
            mask &= rows[:, one] == rows[:, other]
        if self.entangled:
            free = [column for column in self.tiles if all(column != other for _, other in self._tied)]
            changed = [(rows[:, free] != np.array(row)[free]).sum(axis=1) for row in self.sound]
            mask &= np.min(changed, axis=0) <= 1
        warps = np.array([knob.kind == "num_warps" for knob in self.knobs.knobs])
        for large in (self.values(np.array([row]), case) for failed, row in self._too_large if failed == case):
            mask &= ~np.where(warps, estimates.values == large, estimates.values >= large).all(axis=1)
        columns = {knob.name: estimates.values[:, column] for column, knob in enumerate(self.knobs.knobs)}
        for whole, part in self.knobs.divisible:
            mask &= columns[whole] % columns[part] == 0
        return mask, estimates

    def fitting_cases(self, row: Row) -> tuple[int, ...]:
        rows, cases = np.array([row], dtype=float), range(len(self.start))
        return tuple(case for case in cases if self.outlook(self.values(rows, case), case).fits[0])

    def traits(self, rows: Sequence[Row], case: int) -> list[tuple[float, ...]]:
        """ConfigTraits for the store: of the source as given, and then of each row. Empty where one does not fit."""
        table = np.array(rows, dtype=float).reshape(len(rows), len(self.origin))
        found = self.outlook(np.vstack([self.values_at_start(case), self.values(table, case)]), case)
        if found.portable is None:
            return [()] * (1 + len(rows))
        usable = found.fits & np.isfinite(found.portable).all(axis=1)
        return [tuple(row) * bool(ok) for row, ok in zip(found.portable.round(2).tolist(), usable, strict=True)]

    def values(self, rows: Array, case: int) -> Array:
        """What the kernels would see on this case."""
        values = np.array(rows, dtype=float)
        for column, knob in enumerate(self.knobs.knobs):
            seen = self._seen(knob, case)
            given = self._given(knob) if knob.autotuner or not seen else seen
            chosen = np.where(rows[:, column] == AS_GIVEN, given, rows[:, column])
            values[:, column] = np.minimum(chosen, self._ceiling(knob, case)) if seen else given
        return values

    def values_at_start(self, case: int) -> Array:
        return np.array([[self._seen(knob, case) or self._given(knob) for knob in self.knobs.knobs]], dtype=float)

    def outlook(self, values: Array, case: int) -> ConfigEstimates:
        # The last row is the source as given, which sets the scale: what it needs must be possible.
        table = np.vstack([values, self.values_at_start(case)])
        profile = self.start[case]
        cycles = np.full(len(table), 1 + profile.torch_bytes * self.gpu.clock_mhz / (self.gpu.bandwidth_gbps * 1e3))
        fits, traits, by_share = np.ones(len(table), dtype=bool), [], {}
        of_knobs, of_traits = np.zeros(len(self.origin)), []
        for site, body, launches in self._kinds_of_launch[case]:
            columns = enumerate(self.knobs.knobs)
            settings = [
                (knob, use, table[:, column]) for column, knob in columns for use in knob.uses if use.site == site
            ]
            expected = forecast(self.gpu, launches[-1], body, settings, len(table))
            cycles += len(launches) * expected.cycles
            for need, limit in (
                (expected.shared_bytes, self.gpu.max_shared_per_block),
                (expected.largest_block, _MAX_BLOCK_ELEMENTS),
                (expected.elements_per_thread, MAX_REGISTERS),  # more would spill whole blocks, and compile slowly
            ):
                fits &= need <= max(limit, need[-1])
            share = len(launches) * expected.cycles[-1]
            by_share[share] = expected.launch_traits
            of_knobs += [share * any(use.site == site for use in knob.uses) for knob in self.knobs.knobs]
            of_traits += [share, share]
            traits += [expected.elements_per_thread, expected.resident_warps]
        logs = np.log2(traits).T if traits else np.zeros((len(table), 0))
        portable = np.array([np.log(cycles), *by_share[max(by_share)]]).T[:-1] if by_share else None
        importance = np.minimum(1, np.array([*of_knobs, *of_traits]) / max(by_share)) if by_share else None
        return ConfigEstimates(values, np.log(cycles[:-1]), logs[:-1], fits[:-1], portable, importance)

    def bound(self, column: int, value: int) -> None:
        """The knob's value, and those that are further from the source's own, are not tried again."""
        given = self._given(self.knobs.knobs[column])
        side = 1 if value > given else -1
        own = self.origin[column]
        kept = [other for other in self.choices[column] if other == own or (other - value) * side < 0]
        self.choices[column] = kept or [own]  # it may have been frozen at the value that now fails

    def freeze(self, column: int, value: int) -> None:
        self.choices[column] = [value]

    def forbid_tiles(self, row: Row) -> None:
        self._wrong_tiles.append(row)

    def parted_tiles(self, row: Row, worked: Sequence[Row]) -> list[tuple[int, int]]:
        """The pairs of tile sizes that differ in this row alone."""
        pairs = [(a, b) for a, b in itertools.combinations(self.tiles, 2) if row[a] != row[b]]
        return [(a, b) for a, b in pairs if all(each[a] == each[b] != AS_GIVEN for each in worked)]

    def equals_of(self, column: int) -> list[int]:
        """The tile sizes that the source sets like this one: in other launches if there are any, or else its own."""
        given = [(own, self._given(knob)) for own, knob in zip(self.origin, self.knobs.knobs, strict=True)]
        equal = [other for other in self.tiles if other != column and given[other] == given[column]]
        parameters = [knob.uses[0].parameter for knob in self.knobs.knobs]
        namesakes = [other for other in equal if parameters[other] == parameters[column]]
        return (namesakes or equal) if column in self.tiles else []

    def tie(self, one: int, other: int) -> None:
        self._tied = sorted({*self._tied, (min(one, other), max(one, other))})

    def is_parted(self, row: Row) -> bool:
        return any(row[one] != row[other] for one, other in self._tied)

    def note_too_large(self, row: Row, case: int) -> None:
        self._too_large.append((case, row))

    def _seen(self, knob: Knob, case: int) -> int | None:
        launches = reversed(self.start[case].launches)
        return next((use.seen_in(launch) for launch in launches for use in knob.uses if use.site.made(launch)), None)

    def _given(self, knob: Knob) -> int:
        """The source's value on the last case that launches the kernel."""
        seen = (self._seen(knob, case) for case in reversed(range(len(self.start))))
        return next((value for value in seen if value), knob.values[0])

    def _ceiling(self, knob: Knob, case: int) -> float:
        """For a cap, the size from which on it makes no difference."""
        seen, setting = self._seen(knob, case), next(iter(knob.settings), None)
        if not (knob.capped and seen and setting):
            return math.inf
        cap = constant(setting.node) if setting.how == "replace" else None  # type: ignore[arg-type]
        if setting.how == "cap" or (cap and seen < cap):
            return seen
        use = knob.uses[0]
        span = self.knobs.footprints[use.site].spans.get(use.parameter)
        lengths = [evaluate(span, numbers(launch)) for launch in self.start[case].launches if use.site.made(launch)]
        return float(max(seen, 2 ** math.ceil(math.log2(lengths[-1])))) if lengths and lengths[-1] > 0 else math.inf


def _kinds_of_launch(knobs: Knobs, profile: CaseProfile) -> Iterator[tuple[LaunchSite, Footprint, list[Launch]]]:
    """A site's launches that run the same code, with the part of the kernel that their flags select."""
    for site, body in knobs.footprints.items():
        tuned = {use.parameter for knob in knobs.knobs for use in knob.uses if use.site == site}
        alike: dict[tuple[tuple[str, float], ...], list[Launch]] = {}
        for launch in filter(site.made, profile.launches):
            flags = tuple(each for each in numbers(launch).items() if each[0] in launch.constants.keys() - tuned)
            alike.setdefault(flags, []).append(launch)
        for flags, launches in alike.items():
            yield site, footprint(site.kernel, knobs.module.kernels, body.descriptors, dict(flags)), launches
