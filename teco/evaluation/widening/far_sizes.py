"""Follows each size far beyond the timed ones: by addresses, a compile and an estimate, on the virtual GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.verification.verifier import Verifier
from teco.records.calls import Call
from teco.records.jobs.probe import Inputs
from teco.records.profile import CaseProfile
from teco.records.workload import Case

FARTHEST = 16  # times the timed size, or that many times smaller
_LOSS = 1.05  # an estimate this much above the original's
_SPARE_REGISTERS = 8
_LARGEST_TILE, _MOST_PER_THREAD = 2**16, 512  # elements; beyond either, a compile takes minutes
_WIDE_ROW = 2**14  # a tile that shrinks on one axis as this one grows has stopped doing so by here


@dataclass(frozen=True)
class Direction:
    """One size of a timed case, going up or down."""

    start: Case
    value: int
    resized: Callable[[int], Case | None]  # None for a value that need not be tried
    grows: bool
    is_fixed: bool = False  # the spec never varies it, so where it sets a tile it is only doubled

    def at(self, factor: int) -> Case | None:
        return self.resized(self.value * factor if self.grows else self.value // factor)


@dataclass(frozen=True)
class _Step:
    """A call on which both the variant and the original launch."""

    ours: CaseProfile
    theirs: CaseProfile

    @property
    def loses(self) -> bool:
        return bool(self.ours.time and self.theirs.time and self.ours.time / self.theirs.time > _LOSS)


@dataclass
class FarSizes:
    """Collects the far calls on which one source launches, and those on which it is expected to lose."""

    source: str
    verifier: Verifier
    launcher: CornerLauncher
    launched: list[Call] = field(default_factory=list)
    slower: list[Call] = field(default_factory=list)
    _tried: list[Case] = field(default_factory=list)
    _refused: list[Case] = field(default_factory=list)

    def launches(self, cases: Sequence[Case]) -> list[bool]:
        return [step is not None for step in self._steps(cases)]

    def unbounded(self, directions: Sequence[Direction]) -> list[bool]:
        """For each, whether a still larger size would take no more of an SM, nor a taller grid than the original."""
        starts, originals = self.launcher.side_by_side(self.source, [each.start for each in directions])
        follows = compiled_in = [_is_compiled_in(each, start) for each, start in zip(directions, starts, strict=True)]
        timed = list(map(_Step, starts, originals))
        held = [_held_per_thread(each, start, None) for each, start in zip(directions, timed, strict=True)]

        def rung(factor: int, wanted: Sequence[bool]) -> list[_Step | None]:
            cases = [
                each.at(factor)
                if is_wanted
                and elements * factor <= _MOST_PER_THREAD
                and not (tiled and factor > 2 and (each.is_fixed or each.value * factor > _LARGEST_TILE))
                else None
                for each, is_wanted, tiled, elements in zip(directions, wanted, follows, held, strict=True)
            ]
            steps = iter(self._steps([case for case in cases if case]))
            return [next(steps) if case else None for case in cases]

        # A size that is compiled in may set a tile, or merely an address, or a tile that has reached its cap.
        doubled = rung(2, [tiled or elements > 0 for tiled, elements in zip(follows, held, strict=True)])
        follows = [
            tiled and not (step and (_takes_no_more(step.ours, start) or not _is_compiled_in(each, step.ours, 2)))
            for each, tiled, step, start in zip(directions, follows, doubled, starts, strict=True)
        ]
        held = list(map(_held_per_thread, directions, timed, doubled))
        # Where no larger block may be compiled, the size can still fill the one that there is.
        full = [each for each, elements in zip(directions, held, strict=True) if 2 * elements > _MOST_PER_THREAD]
        self._steps([case for each in full if (case := each.resized(1 << (each.value - 1).bit_length()))])
        near = rung(4, [True] * len(directions))
        rung(2, [step is None or step.loses for step in near])
        far = rung(FARTHEST, [bool(s and not (tiled and s.loses)) for s, tiled in zip(near, follows, strict=True)])
        rung(8, [bool(a and not a.loses and (b is None or b.loses)) for a, b in zip(near, far, strict=True)])

        def is_free(
            direction: Direction, start: CaseProfile, is_constant: bool, elements: int, *steps: _Step | None
        ) -> bool:
            ladder = {factor: step for factor, step in zip((2, 4, FARTHEST), steps, strict=True) if step}
            if FARTHEST in ladder and is_constant and (factor := self._widest(direction)):
                case = direction.at(factor) if elements * factor <= _MOST_PER_THREAD else None
                if case is None or (wide := self._steps([case])[0]) is None:
                    return False
                ladder[factor] = wide
            if not (ladder and direction.grows):
                return False
            last, near = max(ladder), ladder.get(4)
            if near and last >= FARTHEST:
                is_flat = all(_scales_freely(near, ladder[factor]) for factor in {FARTHEST, last} & ladder.keys())
            elif near and direction.at(FARTHEST) in self._refused:
                is_flat = _scales_freely(_Step(start, start), near)
            else:
                is_untried = direction.at(FARTHEST) not in self._tried
                is_flat = bool(near and is_untried and not near.loses and _has_the_same_tiles(near))
            return is_flat or self._is_refused(direction.at(2 * last))  # then the original has the limit

        return list(map(is_free, directions, starts, compiled_in, held, doubled, near, far))

    def _widest(self, direction: Direction) -> int | None:
        """Beyond the far size, the largest factor up to a wide row that the original takes."""
        factors = (FARTHEST << shift for shift in range(_WIDE_ROW.bit_length(), 0, -1))
        return next(
            (n for n in factors if direction.value * n <= _WIDE_ROW and not self._is_refused(direction.at(n))), None
        )

    def _is_refused(self, case: Case | None) -> bool:
        trials = self.verifier.try_calls(self.source, [Inputs(case)], dry=True) if case else []
        return any(trial.outcome == "refused" for trial in trials)

    def _steps(self, cases: Sequence[Case]) -> list[_Step | None]:
        trials = self.verifier.try_calls(self.source, [Inputs(case) for case in cases], dry=True)
        self._tried += cases
        self._refused += [case for case, trial in zip(cases, trials, strict=True) if trial.outcome == "refused"]
        sound = {index: trial.call for index, trial in enumerate(trials) if trial.outcome == "matches" and trial.call}
        ours, theirs = self.launcher.side_by_side(self.source, [cases[index] for index in sound])
        steps: list[_Step | None] = [None] * len(cases)
        for (index, call), step in zip(sound.items(), map(_Step, ours, theirs), strict=True):
            if step.ours.time:
                steps[index] = step
                self.launched.append(call)
                self.slower += [call] * step.loses
        return steps


def _is_compiled_in(direction: Direction, profile: CaseProfile, factor: int = 1) -> bool:
    constants = [value for launch in profile.launches for value in launch.constants.values() if type(value) is int]
    return direction.grows and any(1 <= value / (factor * direction.value) < 2 for value in constants)


def _held_per_thread(direction: Direction, start: _Step, doubled: _Step | None) -> int:
    """The most elements of a block that may grow with the size, in the variant or in the original."""
    pairs = ((start.ours, doubled and doubled.ours), (start.theirs, doubled and doubled.theirs))
    growing = [
        before
        for before, after in pairs
        if _is_compiled_in(direction, before) and not (after and _per_thread(after) <= _per_thread(before))
    ]
    return max(map(_per_thread, growing), default=0)


def _per_thread(profile: CaseProfile) -> int:
    return max((each.elements_per_thread for launch in profile.launches for each in launch.work.accesses), default=0)


def _takes_no_more(larger: CaseProfile, smaller: CaseProfile) -> bool:
    """Of an SM, for each kernel. A few registers come and go with the compiler's choices."""
    before = {each.kernel.function: each.resources for each in smaller.launches}
    return all(
        (old := before.get(each.kernel.function))
        and each.resources.shared_bytes <= old.shared_bytes
        and each.resources.spill_bytes <= old.spill_bytes
        and each.resources.registers <= old.registers + _SPARE_REGISTERS
        for each in larger.launches
    )


def _scales_freely(near: _Step, far: _Step) -> bool:
    def height(profile: CaseProfile) -> int:  # the axes that end at 65,535
        return max((max(each.grid[1:]) for each in profile.launches), default=1)

    is_autotuned = all(each.autotuned for each in far.ours.launches)  # among configs that have all been checked
    fits_the_grid = height(far.ours) <= max(height(near.ours), height(far.theirs))
    return fits_the_grid and (is_autotuned or _takes_no_more(far.ours, near.ours) or _has_the_same_tiles(far))


def _has_the_same_tiles(step: _Step) -> bool:
    """If tiles grow with a size as the original's do, both meet their limits together."""
    pairs = list(zip(step.ours.launches, step.theirs.launches, strict=False))
    is_alike = all(new.grid == old.grid and old.constants.items() <= new.constants.items() for new, old in pairs)
    return len(step.ours.launches) == len(step.theirs.launches) and is_alike and _takes_no_more(step.ours, step.theirs)
