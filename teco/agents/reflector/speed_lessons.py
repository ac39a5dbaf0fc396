"""Lessons about speed, with no model: where a strategy family gains, and whether runs support a lesson."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from teco.agents.reflector.fault_lessons import STATISTICS
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.names import known_family, normal_gpu, normal_tag, release
from teco.knowledge.schema import RunRecord
from teco.records.run.strategy import FAMILIES, TUNING_FAMILIES
from teco.records.timing import Timing

_FEWEST_KERNELS = {True: 2, False: 3}  # to say that a family pays, or that it does not: one bad try proves little
_AGREEMENT = 0.75
_FEWEST_AGAINST = 2
# These two are written to lesson files and read back, so they are part of the store's format: never reword them.
_REASON_ENDING = "runs contradict it"
_NO_GAIN = "gained nothing"


@dataclass(frozen=True)
class SpeedClaim:
    """What a speed lesson asserts: that a strategy family gives a speedup (`pays`), or that it does not."""

    family: str
    pays: bool

    @classmethod
    def of(cls, lesson: Lesson) -> "SpeedClaim | None":
        """A lesson that names a family recommends it. A warning against one names it in its evidence instead."""
        if lesson.kind != "speed":
            return None
        if lesson.family:
            return cls(lesson.family, pays=True) if known_family(lesson.family) != "other" else None
        warnings = (re.fullmatch(rf"(\w+) {_NO_GAIN}", each.note) for each in lesson.evidence if each.supports)
        return next((cls(match[1], pays=False) for match in warnings if match), None)

    def evidence_in(self, run: RunRecord) -> Evidence | None:
        """None unless the run timed a correct attempt of the family."""
        attempts = [each for each in run.attempts if each.strategy.family == self.family]
        timed = [each for each in attempts if each.outcome in ("won", "no_gain") and each.speedup]
        if not timed:
            return None
        best = max(timed, key=lambda each: (each.outcome == "won", each.speedup))
        won = best.outcome == "won"
        return Evidence(
            run.run_id,
            supports=won == self.pays,
            note=f"{self.family} {'won' if won else _NO_GAIN}",
            timing=run.timing,
            speedup=float(f"{best.speedup:.3g}"),
            gpu=run.gpu,
            triton=release(run.triton_version),
        )


def same_claim(one: Lesson, other: Lesson) -> bool:
    return one.kind == other.kind and SpeedClaim.of(one) == SpeedClaim.of(other)


def rewriting_families(run: RunRecord) -> list[str]:
    """The run's families that change code. Every candidate is tuned, so a lesson about tuning would be useless."""
    families = {each.strategy.family for each in run.attempts}
    return sorted(families.intersection(FAMILIES) - {*TUNING_FAMILIES, "other"})


def speed_lessons(runs: Sequence[RunRecord]) -> Iterator[Lesson]:
    """For each family and GPU, the kinds of kernel on which different kernels agree. `runs` are oldest first."""
    groups: dict[tuple[str, str, Timing], dict[str, RunRecord]] = defaultdict(dict)
    for run in runs:
        for family in rewriting_families(run):
            if SpeedClaim(family, pays=True).evidence_in(run):
                groups[family, normal_gpu(run.gpu), run.timing][run.fingerprint] = run
    # Measured groups come first, so that theirs are the lessons that estimates then join.
    for (family, gpu, _), kernels in sorted(groups.items(), key=lambda item: (item[0][2] != "measured", item[0])):
        for claim in (SpeedClaim(family, pays=True), SpeedClaim(family, pays=False)):
            yield from _generalised(claim, gpu, list(kernels.values()))


def contradicted_by_runs(lesson: Lesson) -> bool:
    """Whether the reflector set this status, not a person. Stored lessons record that only in their `reason`."""
    return lesson.status == "contradicted" and lesson.reason.endswith(_REASON_ENDING)


def standing(lesson: Lesson) -> tuple[bool, str]:
    """Whether the evidence contradicts it, and the vote in words. Estimates count only if nothing was measured."""
    timing = "measured" if any(each.timing == "measured" for each in lesson.evidence) else "estimated"
    votes = [each.supports for each in lesson.evidence if each.timing == timing]
    against = votes.count(False)
    count = f"{against} of {len(votes)} {timing} {_REASON_ENDING}"
    return against >= _FEWEST_AGAINST and 2 * against >= len(votes), count


def _generalised(claim: SpeedClaim, gpu: str, runs: Sequence[RunRecord]) -> Iterator[Lesson]:
    """Takes the operation or bottleneck that explains most of the runs, then does so for those that are left."""
    evidence = {run.run_id: found for run in runs if (found := claim.evidence_in(run))}
    while True:
        votes: dict[str, list[RunRecord]] = defaultdict(list)
        for run in runs:
            for tag in _operations_and_bottlenecks(run):
                votes[tag].append(run)
        options = []
        for tag, voters in votes.items():
            agreeing = sum(evidence[run.run_id].supports for run in voters)
            if agreeing >= max(_FEWEST_KERNELS[claim.pays], _AGREEMENT * len(voters)):
                is_operation = tag in voters[0].characteristics.operation
                options.append((len(voters) - 2 * agreeing, not is_operation, tag))
        if not options:
            return
        tag = min(options)[2]
        verb = "pays" if claim.pays else "seldom pays"
        yield Lesson(
            text=f"On {tag.replace('_', ' ')} kernels on {gpu}, it {verb} to {FAMILIES[claim.family]}.",
            family=claim.family if claim.pays else None,
            conditions=Conditions(tags=(tag,), gpus=(gpu,)),
            evidence=tuple(evidence[run.run_id] for run in votes[tag]),
            author=STATISTICS,
        )
        runs = [run for run in runs if tag not in _operations_and_bottlenecks(run)]


def _operations_and_bottlenecks(run: RunRecord) -> set[str]:
    kernel = run.characteristics
    return {*kernel.operation, *kernel.bottleneck}.intersection(map(normal_tag, kernel.tags))
