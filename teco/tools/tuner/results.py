"""What tuning one source gives back."""

from dataclasses import dataclass

from teco.records.profile import CaseProfile
from teco.records.run.strategy import Config
from teco.records.verdict import Fault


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
