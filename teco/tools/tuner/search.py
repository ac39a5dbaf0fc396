"""The tuning loop: propose configs, time them, verify the fastest, and rule out what fails."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from teco.evaluation.interface import SourceEvaluator
from teco.evaluation.runner.deadline import OutOfTimeError
from teco.hardware.gpus import Gpu
from teco.records.profile import CaseProfile
from teco.records.run.strategy import Config
from teco.records.timing import geometric_mean
from teco.records.verdict import Fault
from teco.tools.knobs import Knobs, find_knobs
from teco.tools.tuner.proposer import Proposer
from teco.tools.tuner.recombining import Recombiner
from teco.tools.tuner.space import ConfigSpace, Row
from teco.tools.tuner.surrogate import NOISE

_BATCH = 3  # compiled side by side; a larger batch learns later
_MAX_LEADERS = 4
_MOST_ERRORS = 2  # with a value that has never worked, before it is not tried again
_TOO_LARGE = Fault("out_of_resources", "its blocks cannot fit an SM at this size, so it was not compiled")


@dataclass(frozen=True)
class Trial:
    config: Config
    profiles: tuple[CaseProfile, ...]  # one for each timed case, in the workload's order


@dataclass(frozen=True)
class TunedSource:
    source: str
    config: Config  # empty for the source as it was given
    profiles: tuple[CaseProfile, ...]


@dataclass(frozen=True)
class Tuning:
    start: tuple[CaseProfile, ...]  # of the source as it was given
    trials: tuple[Trial, ...] = ()
    leaders: tuple[TunedSource, ...] = ()  # verified, best overall first; the given source may be one
    faults: tuple[Fault, ...] = ()  # of the configs that led, and failed the checks


def tune(
    source: str,
    judge: SourceEvaluator,
    gpu: Gpu,
    *,
    trials: int,
    seed: int,
    families: frozenset[str] | None = None,
    earlier: Sequence[Config] = (),
    first: Sequence[Config] = (),
    neighbours: int = 0,
    hints: Sequence[Config] = (),
    correction: Sequence[float] = (),
    most_recalled: int | None = None,
    cases: Sequence[int] | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> Tuning:
    """Tries at most `trials` configs for the sake of `cases`.

    It begins with `first`, then that many `neighbours` of the best so far, then `hints`, and then its own choices.
    Experience, which is the hints and the `correction` of its prior, picks at most `most_recalled` of the trials.
    It goes on from the `earlier` trials of the same source, whose times `judge` remembers.
    """
    start = judge.profile([source])[0]
    if not any(profile.time for profile in start) or judge.verify(source, "quick").status != "pass":
        return Tuning(start)
    knobs = find_knobs(source, start, judge.workload.target.name, judge.workload.edit)
    search = ConfigSearch(knobs, start, judge, gpu, seed=seed, families=families, cases=cases, correction=correction)
    search.go_on_from(earlier)
    return search.run(
        trials, hints, should_stop, on_trial, first=first, neighbours=neighbours, most_recalled=most_recalled
    )


class ConfigSearch:
    """A search for the fastest values of the knobs of one source, which has passed verification."""

    def __init__(
        self,
        knobs: Knobs,
        start: tuple[CaseProfile, ...],
        judge: SourceEvaluator,
        gpu: Gpu,
        *,
        seed: int,
        families: frozenset[str] | None = None,
        cases: Sequence[int] | None = None,
        correction: Sequence[float] = (),
    ) -> None:
        self.knobs, self.judge = knobs, judge
        self.given = TunedSource(knobs.module.source, {}, start)
        self.space = ConfigSpace(knobs, start, gpu, families)
        timed = [case for case, profile in enumerate(start) if profile.time]
        aimed = [case for case in timed if case in (cases or ())] or timed
        self.weights = {case: judge.workload.cases[case].weight for case in aimed}
        self.proposer = Proposer(self.space, self.weights, seed, correction)
        self.recombiner = Recombiner(self.space, self.weights)
        self.results: dict[Row, tuple[CaseProfile, ...]] = {}
        self.contenders: dict[Row, TunedSource] = {}
        self.passed = {self.given.source}
        self.binaries = {machine_code(start): self.space.origin}
        self.strikes: Counter[tuple[int, int]] = Counter()
        self.partings: Counter[tuple[int, int]] = Counter()  # by the two knobs that were always equal when it worked
        self.faults: list[Fault] = []

    def go_on_from(self, earlier: Sequence[Config]) -> None:
        if rows := self._claimed(earlier):
            self._time(rows)
            self._verify_leaders()

    def run(
        self,
        budget: int,
        hints: Sequence[Config] = (),
        should_stop: Callable[[], bool] = lambda: False,
        on_trial: Callable[[Trial], None] = lambda trial: None,
        *,
        first: Sequence[Config] = (),
        neighbours: int = 0,
        most_recalled: int | None = None,
    ) -> Tuning:
        trials: list[Trial] = []
        try:
            self._try(budget, trials, first, neighbours, hints, most_recalled, should_stop, on_trial)
        except OutOfTimeError:  # what has been verified stands
            self.contenders = {row: each for row, each in self.contenders.items() if each.source in self.passed}
        return Tuning(self.given.profiles, tuple(trials), tuple(self._leaders()), tuple(self.faults))

    def _try(
        self,
        budget: int,
        trials: list[Trial],
        first: Sequence[Config],
        neighbours: int,
        hints: Sequence[Config],
        most_recalled: int | None,
        should_stop: Callable[[], bool],
        on_trial: Callable[[Trial], None],
    ) -> None:
        queued, recalled = self._claimed(first), list(hints)
        self.proposer.experience_left = budget if most_recalled is None else most_recalled
        tunable = any(len(choices) > 1 for choices in self.space.choices)
        while tunable and len(trials) < budget and not should_stop():
            left = budget - len(trials)
            is_last_kept = self.recombiner.has_parts and not neighbours  # for the best of each kernel together
            count = min(_BATCH, max(1, left - is_last_kept))
            if not (queued or neighbours):
                queued, recalled = self._claimed(recalled, self.proposer.experience_left), []
                self.proposer.experience_left -= len(queued)
            rows, queued = queued[:count], queued[count:]
            if not (rows or neighbours):
                rows = list(islice(filter(self.proposer.claim, self.recombiner.rows(self.results)), 1))
            if not rows:
                near = min(count, neighbours)
                rows = self.proposer.propose(self.results, len(trials), near or count, near=bool(near))
                neighbours -= near
            if not rows:
                break
            for variant in self._time(rows):
                trials.append(Trial(variant.config, variant.profiles))
                on_trial(trials[-1])
            self._verify_leaders()

    def _time(self, rows: list[Row]) -> list[TunedSource]:
        configs = [self.space.config(row) for row in rows]
        sources = [self.knobs.apply(config) for config in configs]
        variants = list(map(TunedSource, sources, configs, self._profile(rows, sources)))
        for row, variant in zip(rows, variants, strict=True):
            self._record(row, variant)
        return variants

    def _claimed(self, configs: Sequence[Config], most: int | None = None) -> list[Row]:
        rows = [self.space.row(config) for config in map(self.knobs.resolve, configs) if config]
        return list(islice((row for row in rows if self.space.config(row) and self.proposer.claim(row)), most))

    def _profile(self, rows: list[Row], sources: list[str]) -> list[tuple[CaseProfile, ...]]:
        """Leaves out the cases that a config is too large for, which are the slowest to compile."""
        fitting = [self.space.fitting_cases(row) for row in rows]
        profiles = [[CaseProfile(given.case, fault=_TOO_LARGE) for given in self.given.profiles] for _ in rows]
        for cases in dict.fromkeys(fitting):
            batch = [place for place, own in enumerate(fitting) if own == cases]
            answers = self.judge.profile([sources[place] for place in batch], cases)
            for place, answer in zip(batch, answers, strict=True):
                for case, profile in zip(cases, answer, strict=True):
                    profiles[place][case] = profile
        return list(map(tuple, profiles))

    def _record(self, row: Row, variant: TunedSource) -> None:
        self.results[row] = variant.profiles
        kinds = [profile.fault.kind if profile.fault else None for profile in variant.profiles]
        for case, kind in enumerate(kinds):
            if kind == "out_of_resources":
                self.space.note_too_large(row, case)
        if all(kind in ("compile_error", "exception") for kind in kinds):
            self._note_error(row)
        if all(kinds):
            return
        same_code = self.binaries.setdefault(machine_code(variant.profiles), row)
        differing = [column for column, value in enumerate(row) if value != same_code[column]]
        # The config that an autotuner picks repeats its launches, but saves the picking.
        if same_code == row or (same_code == self.space.origin and any(knob.autotuner for knob in self.knobs.knobs)):
            self.contenders[row] = variant
        elif len(differing) == 1:
            column = differing[0]
            if not self.knobs.knobs[column].capped and min(row[column], same_code[column]) > 2:
                self.space.freeze(column, same_code[column])

    def _note_error(self, row: Row) -> None:
        """For a config that raises, or does not compile, on every case."""
        worked = [self.space.origin, *self.contenders]
        for column, value in enumerate(row):
            if all(other[column] != value for other in worked):
                self.strikes[column, value] += 1
                if self.strikes[column, value] == _MOST_ERRORS:
                    self.space.bound(column, value)
        if not any(self._same_tiles(row, other) for other in worked):
            self.space.forbid_tiles(row)
        for pair in self.space.parted_tiles(row, worked):
            self.partings[pair] += 1
            if self.partings[pair] == _MOST_ERRORS:
                self.space.tie(*pair)

    def _verify_leaders(self) -> None:
        """At once, because a config that skips work looks fast and would draw the search after it."""
        while unchecked := [variant for variant in self._leaders() if variant.source not in self.passed]:
            row = next(row for row, variant in self.contenders.items() if variant is unchecked[0])
            if not self._passes(row):
                self._rule_out(row)

    def _passes(self, row: Row) -> bool:
        source = self.knobs.apply(self.space.config(row))
        if (verdict := self.judge.verify(source, "quick")).status != "pass":
            self.faults += verdict.faults[:1] or [Fault("unsupported", verdict.problem)]
            return False
        self.space.sound.add(row)
        self.passed.add(source)
        return True

    def _rule_out(self, row: Row) -> None:
        """Finds the knobs of a wrong config that also fail when changed alone.

        The value that failed, and those further from the source's own, are not tried again, and cannot win. If it is
        right with the tile sizes that were equal to it, as a forward pass's is with its backward's, they are tied.
        """
        origin = self.space.origin
        tiles_are_sound = any(self._same_tiles(row, other) for other in self.space.sound)
        columns = range(len(row)) if tiles_are_sound else self.space.tiles
        unproven = [column for column in columns if all(other[column] != row[column] for other in self.space.sound)]
        failing = []
        for column in unproven:
            known = len(self.faults)
            if self._passes(self._with_value(row[column], [column])):
                continue
            failing.append(column)
            equals = [other for other in self.space.equals_of(column) if row[column] in self.space.choices[other]]
            if any(fault.kind == "wrong_structure" for fault in self.faults[known:]):  # the result's shape follows it
                self.space.freeze(column, origin[column])
            elif equals and self._passes(self._with_value(row[column], [column, *equals])):
                for partner in equals:
                    self.space.tie(column, partner)
            else:
                self.space.bound(column, row[column])
        if not tiles_are_sound:
            self.space.forbid_tiles(row)
            self.space.entangled |= not failing
        for other in [other for other, variant in self.contenders.items() if variant.source not in self.passed]:
            is_bounded = any(other[column] not in self.space.choices[column] for column in failing)
            if other == row or is_bounded or self.space.is_parted(other):
                del self.contenders[other], self.results[other]

    def _with_value(self, value: int, columns: Sequence[int]) -> Row:
        return tuple(value if column in columns else own for column, own in enumerate(self.space.origin))

    def _same_tiles(self, a: Row, b: Row) -> bool:
        return all(a[column] == b[column] for column in self.space.tiles)

    def _leaders(self) -> list[TunedSource]:
        """The best overall, then whichever gains most on the cases that it wins by more than noise."""
        variants = [self.given, *self.contenders.values()]
        weights = list(self.weights.values())
        times = [[each.time.ms if each.time else math.inf for each in variant.profiles] for variant in variants]
        overall = [geometric_mean([ms[case] for case in self.weights], weights) for ms in times]
        first = overall.index(min(overall))
        chosen = [first if overall[first] * (1 + NOISE) < overall[0] else 0]
        while len(chosen) < _MAX_LEADERS:
            best = [min(times[index][case] for index in chosen) for case in range(len(times[0]))]
            ratios = [
                [min(old / new, 1e3) for old, new in zip(best, ms, strict=True) if new * (1 + NOISE) < old]
                for ms in times
            ]
            gains = [geometric_mean(won) ** len(won) for won in ratios]
            if max(gains) == 1:
                break
            chosen.append(gains.index(max(gains)))
        return [variants[index] for index in chosen]


def machine_code(profiles: Sequence[CaseProfile]) -> tuple[object, ...]:
    """Equal for two sources that give the GPU the same work."""
    return tuple(
        tuple((launch.binary, launch.grid, *launch.scalars.values()) for launch in profile.launches)
        for profile in profiles
    )
