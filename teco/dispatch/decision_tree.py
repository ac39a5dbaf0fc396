"""Fits a small decision tree that maps each problem (a timed case) to one of a few options (variants)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

_EXHAUSTIVE_UP_TO = 10  # problems; with more, each node tries only its most promising cut
_SHORTLIST = 8  # for how many sets of options, of each size, a tree is fitted
_LEAF_PENALTY = 1 / 30  # each further leaf or option must improve the overall mean by this share of the margin
_FORBIDDEN = 1e9  # stands in for infinity, which sums and differences would turn into NaN
_TIE = 1e-9


@dataclass(frozen=True)
class Cut:
    """Problems whose `feature` is at most `low` go to `below`. None lay between `low` and `high`."""

    feature: int
    low: float
    high: float
    below: "Cut | int"  # a leaf is an option's index
    above: "Cut | int"

    @property
    def threshold(self) -> int:
        return round_between(int(self.low), int(self.high))


@dataclass(frozen=True)
class _Fit:
    tree: Cut | int
    loss: float  # the regret (time lost against each problem's best option), plus a penalty for each leaf


def fit_tree(
    times: Floats,
    features: Floats,
    weights: Floats,
    *,
    margin: float,
    max_options: int,
    fallback: int | None = None,
) -> Cut | int:
    """A small tree that aims to be within `margin` of each problem's best time. Every leaf must earn its penalty.

    `times` is problems x options, infinite where an option is forbidden. `features` is problems x features;
    of equally good cuts, the one with the widest gap wins. `fallback` is open to every leaf, wins ties, and
    does not count towards `max_options`.
    """
    noise = math.log(margin)
    excess = np.log(times) - np.log(times.min(axis=1, keepdims=True))
    weighted = np.maximum(np.minimum(excess, _FORBIDDEN) - noise, 0) * (weights / weights.sum())[:, None]
    regret = np.where(np.isinf(times), _FORBIDDEN, weighted)
    penalty = max(noise * _LEAF_PENALTY, 1e-6)
    always = [] if fallback is None else [fallback]
    lost = np.minimum(excess, 10) * weights[:, None]  # also within the margin, which breaks ties
    best = _Fit(fallback or 0, math.inf)
    for chosen in _shortlist(regret, always, max_options, lost):
        options = always + sorted(chosen, key=lambda option: lost[:, option].sum())
        further = max(len(chosen) - 1, 0)  # the first needs no branch, so any gain beyond the margin is worth it
        lower_bound = regret[:, options].min(axis=1).sum() + penalty * (further + max(len(chosen), 1))
        if lower_bound < best.loss - _TIE:
            fit = _TreeBuilder(regret[:, options], options, features, penalty).fit(np.arange(len(times)))
            if (loss := fit.loss + penalty * further) < best.loss - _TIE:
                best = _Fit(fit.tree, loss)
    return best.tree


def round_between(low: int, high: int) -> int:
    """The roundest number in [low, high) near their geometric middle."""
    middle = math.sqrt(low * high) if low > 0 else (low + high) / 2
    for shift in range(max(abs(high), abs(low)).bit_length(), -1, -1):
        step = 1 << shift
        for candidate in sorted((int(middle // step) + n for n in (0, 1)), key=lambda n: abs(n * step - middle)):
            value = candidate * step
            if low <= value < high and (low <= 0 or middle / 1.5 <= value <= middle * 1.5):
                return value
    return low


def _shortlist(regret: Floats, always: list[int], limit: int, lost: Floats) -> Iterator[tuple[int, ...]]:
    """A beam search over sets of options, smallest first, scored as if each problem got its best member."""
    others = [option for option in range(regret.shape[1]) if option not in always]

    def score(chosen: tuple[int, ...]) -> tuple[float, float]:
        options = [*always, *chosen]
        return regret[:, options].min(axis=1).sum(), lost[:, options].min(axis=1).sum()

    beam: list[tuple[int, ...]] = [()]
    if always:
        yield ()
    for _ in range(min(limit, len(others))):
        grown = {tuple(sorted({*chosen, new})) for chosen in beam for new in others if new not in chosen}
        beam = sorted(sorted(grown), key=score)[: 4 * _SHORTLIST]
        yield from beam[:_SHORTLIST]


class _TreeBuilder:
    """Grows a tree over a fixed set of options, and keeps a cut only if its subtree beats a leaf."""

    def __init__(self, regret: Floats, options: list[int], features: Floats, penalty: float) -> None:
        self._regret, self._options, self._features, self._penalty = regret, options, features, penalty
        self._memo: dict[bytes, _Fit] = {}

    def fit(self, rows: Rows) -> _Fit:
        key = rows.tobytes()
        if key not in self._memo:
            self._memo[key] = self._search(rows)
        return self._memo[key]

    def _search(self, rows: Rows) -> _Fit:
        regret = self._regret[rows]
        totals = regret.sum(axis=0)
        best = _Fit(self._options[int(totals.argmin())], totals.min() + self._penalty)
        lower_bound = regret.min(axis=1).sum() + 2 * self._penalty
        if best.loss <= lower_bound + _TIE:
            return best
        for feature, low, high in self._cuts(rows):
            side = self._features[rows, feature] <= low
            below, above = self.fit(rows[side]), self.fit(rows[~side])
            if below.loss + above.loss < best.loss - _TIE:
                best = _Fit(Cut(feature, low, high, below.tree, above.tree), below.loss + above.loss)
            if best.loss <= lower_bound + _TIE:
                break
        return best

    def _cuts(self, rows: Rows) -> list[tuple[int, float, float]]:
        """The cuts worth trying, the best first."""
        order = self._features[rows].argsort(axis=0, kind="stable")
        values = np.take_along_axis(self._features[rows], order, axis=0)
        places, columns = np.nonzero(values[:-1] < values[1:])
        if not len(places):
            return []
        ordered = self._regret[rows][order]  # place x feature x option
        below = ordered.cumsum(axis=0)[places, columns]
        above = ordered[::-1].cumsum(axis=0)[::-1][places + 1, columns]
        loss = np.round(below.min(axis=1) + above.min(axis=1), 9)
        lows, highs = values[places, columns], values[places + 1, columns]
        gap = np.where(lows > 0, highs / np.maximum(lows, 1), np.inf)  # a yes-or-no feature has the widest
        if len(self._regret) <= _EXHAUSTIVE_UP_TO:
            picked = np.lexsort((columns, -gap, loss))
        elif loss.min() < self._regret[rows].sum(axis=0).min() - self._penalty:
            picked = np.lexsort((columns, -gap, loss))[:1]
        else:
            # No single cut lowers the loss, but two may: separate the problems that prefer different options.
            winners = np.eye(len(self._options))[ordered.argmin(axis=2)].cumsum(axis=0)
            left = winners[places, columns]
            purity = sum((side**2).sum(axis=1) / side.sum(axis=1) for side in (left, winners[-1, 0] - left))
            picked = np.array([np.argmax(purity)])
        return [(int(columns[i]), float(lows[i]), float(highs[i])) for i in picked]
