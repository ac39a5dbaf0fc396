"""Joins the best numbers of each kernel, which different trials may have found.

A trial changes several kernels at once and has only one time, so the cost model tells them apart.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from teco.hardware.cost import estimate_launch
from teco.records.profile import CaseProfile
from teco.tools.tuner.space import ConfigSpace, Row
from teco.tools.tuner.surrogate import NOISE


class Recombiner:
    """`weights` are those of the cases that the search aims at."""

    def __init__(self, space: ConfigSpace, weights: Mapping[int, float]) -> None:
        self._space, self._weights = space, weights
        self._groups: list[set[str]] = []  # of kernels' names; no knob reaches two groups
        for knob in (knob for knob, choices in zip(space.knobs.knobs, space.choices, strict=True) if choices[1:]):
            kernels = {use.site.kernel.name for use in knob.uses}
            apart = [group for group in self._groups if not group & kernels]
            self._groups = [*apart, kernels.union(*(group for group in self._groups if group & kernels))]

    @property
    def has_parts(self) -> bool:
        return len(self._groups) > 1

    def rows(self, results: Mapping[Row, Sequence[CaseProfile]]) -> Iterator[Row]:
        """Those that are expected to beat every trial on some case, the largest gain first."""
        if not self.has_parts:
            return
        known = {self._space.origin: self._space.start, **results}
        rows, weights = list(known), np.array(list(self._weights.values()))
        # By row, case and group.
        times = np.array([[self._by_group(known[row][case]) for case in self._weights] for row in rows])
        calls = np.array([time.ms for case in self._weights if (time := self._space.start[case].time)])
        rest = np.maximum(0, calls - times[0].sum(axis=1))
        totals = times.sum(axis=2) + rest
        best = totals.min(axis=0)
        # A group that a case does not launch keeps the numbers that suit the other cases.
        overall = (times * (weights / best)[:, None]).sum(axis=1)
        picks = [overall.argmin(axis=0)]
        picks += [np.lexsort((overall, times[:, case]), axis=0)[0] for case in range(len(weights))]
        gains = {}
        for pick in picks:
            ratios = best / (times[pick, :, range(len(pick))].sum(axis=0) + rest)
            if ratios.max() > 1 + NOISE:
                gains[self._joined([rows[index] for index in pick])] = weights @ np.log(np.maximum(1, ratios))
        yield from sorted(gains, key=gains.__getitem__, reverse=True)

    def _by_group(self, profile: CaseProfile) -> list[float]:
        if profile.time is None:
            return [np.inf] * len(self._groups)
        return [
            sum(
                estimate_launch(self._space.gpu, launch.resources, launch.work).ms
                for launch in profile.launches
                if launch.kernel.function in group
            )
            for group in self._groups
        ]

    def _joined(self, rows: Sequence[Row]) -> Row:
        """From one row for each group."""
        source = {kernel: row for group, row in zip(self._groups, rows, strict=True) for kernel in group}
        knobs = enumerate(self._space.knobs.knobs)
        return tuple(source.get(knob.uses[0].site.kernel.name, rows[0])[column] for column, knob in knobs)
