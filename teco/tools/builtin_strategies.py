"""The built-in strategies, which need no model: tuning the knobs, and each rewrite that applies."""

from collections.abc import Sequence
from dataclasses import dataclass

from teco.records.profile import CaseProfile, Finding
from teco.records.run.strategy import FAMILIES, Strategy
from teco.records.workload import Workload
from teco.tools.knobs import find_knobs
from teco.tools.rewrites import rewrites

_SMALL_GAIN = 0.15
# No finding shows work that a mask discards, and tuning mends more than the findings that name it.
_UNDIAGNOSED_GAIN = {"skip_work": 0.5, "tile_sizes": 0.3}


@dataclass(frozen=True)
class BuiltinStrategy:
    strategy: Strategy
    source: str  # not yet verified
    families: frozenset[str] | None  # the knobs to tune; None means all


def builtin_moves(
    source: str, workload: Workload, profiles: Sequence[CaseProfile], findings: Sequence[Finding] = ()
) -> list[BuiltinStrategy]:
    """The strategies that apply to `source`, whose own profiles and diagnosis are given, most promising first."""
    knobs = find_knobs(source, profiles, workload.target.name, workload.edit)
    families = frozenset(knob.family for knob in knobs.knobs)
    # Whoever wrote an autotune list has already tried some numbers.
    discount = 0.6 if knobs.autotuned else 1.0
    strategies = []
    if "tile_sizes" in families:
        # The best number of warps depends on the tile, so the two are tuned together.
        strategies.append(BuiltinStrategy(tuning_strategy("tile_sizes", 0.7 * discount), source, families))
    elif families:
        strategies.append(BuiltinStrategy(tuning_strategy("warps_and_stages", 0.5 * discount), source, families))
    for strategy, result in rewrites(source, profiles).items():
        if knobs.module.may_become(result, workload.edit, workload.target.name):
            strategies.append(BuiltinStrategy(strategy, result, None))
    return sorted(strategies, key=lambda each: -promise(each.strategy, findings))


def promise(strategy: Strategy, findings: Sequence[Finding]) -> float:
    """Its chance of working, times the share of the time that the diagnosis lays to what it changes."""
    severity = max((finding.severity for finding in findings if strategy.family in finding.families), default=0.0)
    return strategy.confidence * (_UNDIAGNOSED_GAIN.get(strategy.family, _SMALL_GAIN) + severity)


def tuning_strategy(family: str, confidence: float) -> Strategy:
    return Strategy(family.replace("_", " "), family, FAMILIES[family], confidence, origin="built_in")
