"""Lets the track records of the built-in strategies reorder a round, and skip those that never gain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from teco.records.profile import Finding
from teco.records.run.journal import PassedOver, Step
from teco.records.run.strategy import Strategy, TrackRecord
from teco.records.timing import Timing
from teco.tools.builtin_strategies import promise

_PRIOR_WEIGHT = 2.0  # a strategy's own confidence counts as much as this many results
_FEWEST_TRIES, _HOPELESS = 4, 0.15


def chance_of_winning(strategy: Strategy, wins: int, tries: int) -> float:
    return (_PRIOR_WEIGHT * strategy.confidence + wins) / (_PRIOR_WEIGHT + tries)


@dataclass(frozen=True)
class Offer:
    """A built-in step, with the diagnosis of the cases that it would serve, and their weight."""

    step: Step
    findings: Sequence[Finding] = ()
    weight: float = 1.0
    record: TrackRecord | None = None

    @property
    def promise(self) -> float:
        return self.weight * promise(self.step.strategy, self.findings)

    def with_record(self, records: Sequence[TrackRecord]) -> "Offer":
        strategy = self.step.strategy
        key = strategy.name, any(strategy.family in finding.families for finding in self.findings)
        return replace(self, record=next((each for each in records if (each.name, each.diagnosed) == key), None))

    @property
    def belief(self) -> float:
        wins, tries = (self.record.wins, self.record.tries) if self.record else (0, 0)
        return chance_of_winning(self.step.strategy, wins, tries)

    @property
    def experienced_promise(self) -> float:
        return self.promise * self.belief / self.step.strategy.confidence

    def is_hopeless(self, timing: Timing) -> bool:
        """Estimates may put a step later in a measured run, but never rule it out."""
        record = self.record
        is_known = record is not None and record.tries >= _FEWEST_TRIES and record.timing in (timing, "measured")
        return is_known and self.belief < _HOPELESS


def steered(
    chosen: Sequence[Offer], waiting: Sequence[Offer], most_changes: int, timing: Timing
) -> tuple[list[Offer], list[PassedOver]]:
    """The round's steps, and those of `chosen` that experience takes out. A skipped step's place may stay empty."""
    kept, passed_over = list(chosen), list[PassedOver]()
    others = sorted((each for each in waiting if not each.is_hopeless(timing)), key=lambda o: -o.experienced_promise)
    for offer in sorted(chosen, key=lambda each: (not each.is_hopeless(timing), each.experienced_promise)):
        rival, skipped = next(iter(others), None), offer.is_hopeless(timing)
        is_beaten = rival and (offer.record or rival.record) and rival.experienced_promise > offer.experienced_promise
        if len(passed_over) >= most_changes or not (skipped or is_beaten):
            continue
        kept[kept.index(offer) : kept.index(offer) + 1] = [others.pop(0)] if rival else []
        records = (each.record for each in (offer, None if skipped else rival) if each and each.record)
        reason = f"in the store, {', and '.join(map(str, records))}"
        passed_over.append(
            PassedOver(offer.step.strategy, offer.step.parent, reason, "skipped" if skipped else "later")
        )
    return kept, passed_over
