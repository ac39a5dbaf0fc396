import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from teco.knowledge.retrieval.correction import WIDTH, features
from teco.records.profile import CaseProfile
from teco.tools.tuner.prior import Array
from teco.tools.tuner.space import ConfigEstimates, ConfigSpace, Mask, Row
from teco.tools.tuner.surrogate import Points, Surrogate

_UNGUIDED_EVERY = 4  # one trial in this many ignores the prior
_FAILURE = math.log(3)  # a config that faults counts as this much slower than the best

Guide = Literal["none", "prior", "experience"]  # the last is the prior, corrected by the store's trials


class Proposer:
    """Picks the configs with the largest expected gain over each case's best time, as each may get its own winner."""

    def __init__(
        self, space: ConfigSpace, weights: Mapping[int, float], seed: int, correction: Sequence[float] = ()
    ) -> None:
        self.space, self.weights = space, weights
        self._correction = np.array(correction)
        self.experience_left = 0  # how many more trials experience may pick
        self._random = np.random.default_rng(abs(seed))
        self._tried: set[bytes] = set()
        if not any(knob.autotuner for knob in space.knobs.knobs):
            self.claim(space.origin)

    def claim(self, row: Row) -> bool:
        """False when the row fits no case, or when the kernels would see what they have seen before."""
        views = [self.space.allowed(np.array([row], dtype=float), case) for case in self.weights]
        key = np.hstack([estimates.values[0] for _, estimates in views]).tobytes()
        fresh = key not in self._tried
        self._tried.add(key)
        return fresh and any(mask[0] for mask, _ in views)

    def propose(
        self, results: Mapping[Row, Sequence[CaseProfile]], done: int, count: int, *, near: bool = False
    ) -> list[Row]:
        """`done` counts the trials so far, also those that were wrong and so are not in `results`.

        With `near`, it picks only among the closest neighbours of the fastest configs.
        """
        leaders = list(dict.fromkeys(self._fastest(results, case) for case in self.weights))
        rows = self.space.candidates(leaders, self._random, self.weights)
        views = {case: self.space.allowed(rows, case) for case in self.weights}
        usable = np.any([mask for mask, _ in views.values()], axis=0)
        rows = rows[usable]
        masks = {case: mask[usable] for case, (mask, _) in views.items()}
        guides = [self._next_guide(done + place) for place in range(count)]
        models = {
            guide: {case: self._model(results, case, views[case][1], usable, guide) for case in self.weights}
            for guide in set(guides)
        }
        values = np.hstack([estimates.values[usable] for _, estimates in views.values()])
        open_rows = np.array([item.tobytes() not in self._tried for item in values], dtype=bool)
        # Among equals, the config that changes least.
        changes = (rows != np.array(self.space.origin)).sum(axis=1)
        # Stages make the least difference, and too many fail alike, so a batch first varies the other knobs.
        shapes = rows[:, [knob.kind != "num_stages" for knob in self.space.knobs.knobs]]
        unlike = np.ones(len(rows), dtype=bool)
        picks: list[Row] = []
        while len(picks) < count and open_rows.any():
            guide = guides[len(picks)]
            gain = sum(
                self.weights[case] * masks[case] * model.expected_gain() for case, model in models[guide].items()
            )
            among = open_rows if guide != "none" and not near else self._closest(values, leaders, open_rows)
            among = among & unlike if (among & unlike).any() else among
            index = int(np.argmax(np.where(among, gain * (1 - 1e-6 * changes), -1)))
            picks.append(tuple(int(value) for value in rows[index]))
            self._tried.add(values[index].tobytes())
            open_rows &= (values != values[index]).any(axis=1)
            unlike &= (shapes != shapes[index]).any(axis=1)
            for by_case in models.values():
                for model in by_case.values():
                    model.assume_tried(index)
        return picks

    def _next_guide(self, done: int) -> Guide:
        if (done + 1) % _UNGUIDED_EVERY == 0:
            return "none"
        if len(self._correction) != WIDTH or self.experience_left <= 0 or done % _UNGUIDED_EVERY == 0:
            return "prior"
        self.experience_left -= 1
        return "experience"

    def _fastest(self, results: Mapping[Row, Sequence[CaseProfile]], case: int) -> Row:
        times = {row: time.ms for row, profiles in results.items() if (time := profiles[case].time)}
        given = self.space.start[case].time
        best = min(times, key=times.__getitem__, default=self.space.origin)
        return best if times and (not given or times[best] < given.ms) else self.space.origin

    def _closest(self, values: Array, leaders: list[Row], open_rows: Mask) -> Mask:
        """The untried configs that are the fewest doublings away from a leader."""
        centres = np.hstack([self.space.values(np.array(leaders, dtype=float), case) for case in self.weights])
        distances = [np.abs(np.log2(values / centre)).sum(axis=1) for centre in centres]
        octaves = np.min(distances, axis=0) / len(self.weights)
        return np.asarray(open_rows & (octaves <= max(1, octaves[open_rows].min())))

    def _model(
        self,
        results: Mapping[Row, Sequence[CaseProfile]],
        case: int,
        estimates: ConfigEstimates,
        usable: Mask,
        guide: Guide,
    ) -> Surrogate:
        rows = np.array(list(results), dtype=float).reshape(len(results), len(self.space.origin))
        seen = self.space.outlook(np.vstack([self.space.values_at_start(case), self.space.values(rows, case)]), case)
        times = [profiles[case].time for profiles in (self.space.start, *results.values())]
        logs = np.array([math.log(max(time.ms, 1e-9)) if time else np.nan for time in times])
        logs = np.nan_to_num(logs, nan=np.nanmin(logs) + _FAILURE)
        return Surrogate(self._points(seen, guide), logs, self._points(estimates, guide)[usable])

    def _points(self, estimates: ConfigEstimates, guide: Guide) -> Points:
        knobs, prior = np.log2(estimates.values), estimates.log_cycles
        if guide == "none":
            return Points(knobs, np.zeros(len(knobs)), estimates.importance)
        if guide == "experience" and estimates.portable is not None:
            prior = prior + np.nan_to_num(features(estimates.portable) @ self._correction)
        return Points(np.hstack([knobs, estimates.traits]), prior, estimates.importance)
