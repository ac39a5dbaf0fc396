"""Lessons about speed, with no model: where a technique gains, and whether runs support a lesson."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from teco.agents.reflector.fault_lessons import STATISTICS
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.names import known_family, normal_gpu, normal_tag, release
from teco.knowledge.schema import Attempt, RunRecord
from teco.records.run.strategy import FAMILIES, TUNING_FAMILIES
from teco.records.text import one_line
from teco.records.timing import Timing

_FEWEST_KERNELS = {True: 2, False: 3}  # to say that a family pays, or that it does not: one bad try proves little
_AGREEMENT = 0.75
_FEWEST_AGAINST = 2
# These two are written to lesson files and read back, so they are part of the store's format: never reword them.
_REASON_ENDING = "runs contradict it"
_NO_GAIN = "gained nothing"


@dataclass(frozen=True)
class SpeedClaim:
    """What a speed lesson asserts: that some techniques of a family give a speedup (`pays`), or that they do not."""

    family: str
    pays: bool
    techniques: frozenset[str] = frozenset()  # in normal form; empty means any

    @classmethod
    def of(cls, lesson: Lesson) -> "SpeedClaim | None":
        """A lesson that names a family recommends it. A warning against one names it in its evidence instead."""
        if lesson.kind != "speed":
            return None
        techniques = frozenset(map(normal_tag, lesson.techniques))
        if lesson.family:
            return cls(lesson.family, True, techniques) if known_family(lesson.family) != "other" else None
        warnings = (re.fullmatch(rf"(\w+) {_NO_GAIN}", each.note) for each in lesson.evidence if each.supports)
        return next((cls(match[1], False, techniques) for match in warnings if match), None)

    def best_attempt(self, run: RunRecord) -> Attempt | None:
        """None unless the run timed a correct attempt of such a technique, and its result counts."""
        attempts = [each for each in run.counted if each.strategy.family == self.family and each.outcome != "failed"]
        named = [each for each in attempts if not self.techniques or normal_tag(each.strategy.name) in self.techniques]
        return max(filter(lambda each: each.gain, named), key=lambda a: (a.outcome == "won", a.gain), default=None)

    def as_shown_by(self, runs: Iterable[RunRecord]) -> "SpeedClaim":
        """If it names no technique, with those that bear it out in the runs."""
        best = filter(None, map(self.best_attempt, runs))
        names = (normal_tag(each.strategy.name) for each in best if (each.outcome == "won") == self.pays)
        return replace(self, techniques=self.techniques or frozenset(names))

    def evidence_in(self, run: RunRecord) -> Evidence | None:
        if not (best := self.best_attempt(run)):
            return None
        won = best.outcome == "won"
        return Evidence(
            run.run_id,
            supports=won == self.pays,
            note=f"{self.family} {'won' if won else _NO_GAIN}",
            timing=run.timing,
            speedup=float(f"{best.gain:.3g}"),
            gpu=run.gpu,
            triton=release(run.triton_version),
        )


def same_claim(one: Lesson, other: Lesson) -> bool:
    """But for the techniques' names, which models choose freely."""
    claims = {(claim := SpeedClaim.of(lesson)) and (claim.family, claim.pays) for lesson in (one, other)}
    return one.kind == other.kind and len(claims) == 1


def rewriting_families(run: RunRecord) -> list[str]:
    """The run's families that change code. Every candidate is tuned, so a lesson about tuning would be useless."""
    families = {each.strategy.family for each in run.attempts}
    return sorted(families.intersection(FAMILIES) - {*TUNING_FAMILIES, "other"})


def speed_lessons(runs: Sequence[RunRecord]) -> Iterator[Lesson]:
    """For each technique and GPU, the kinds of kernel on which different kernels agree. `runs` are oldest first."""
    groups: dict[tuple[str, str, str, Timing], dict[str, RunRecord]] = defaultdict(dict)
    for run in runs:
        families = rewriting_families(run)
        for strategy in (each.strategy for each in run.counted if each.outcome != "failed" and each.gain):
            if strategy.family in families:
                key = strategy.family, normal_tag(strategy.name), normal_gpu(run.gpu), run.timing
                groups[key][run.fingerprint] = run
    # Measured groups come first, so that theirs are the lessons that estimates then join.
    for key, kernels in sorted(groups.items(), key=lambda item: (item[0][-1] != "measured", item[0])):
        family, technique, gpu, _ = key
        for pays in (True, False):
            yield from _generalised(SpeedClaim(family, pays, frozenset([technique])), gpu, list(kernels.values()))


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
        agreeing_runs = [run for run in votes[tag] if evidence[run.run_id].supports]
        strategy = next(filter(None, map(claim.best_attempt, agreeing_runs))).strategy
        tags = tuple(dict.fromkeys([tag, *shared_symptoms(claim, agreeing_runs)]))
        change = strategy.idea if strategy.origin == "built_in" else FAMILIES[claim.family]
        yield Lesson(
            text=(
                f"On {tag.replace('_', ' ')} kernels on {gpu}{''.join(f' with {each}' for each in tags[1:])}, it "
                f"{'pays' if claim.pays else 'seldom pays'} to {change} ({one_line(strategy.name, 48)})."
            ),
            family=claim.family if claim.pays else None,
            conditions=Conditions(tags=tags, gpus=(gpu,)),
            evidence=tuple(evidence[run.run_id] for run in votes[tag] if {*tags} <= {*run.characteristics.tags}),
            author=STATISTICS,
            techniques=tuple(claim.techniques),
        )
        runs = [run for run in runs if tag not in _operations_and_bottlenecks(run)]


def _operations_and_bottlenecks(run: RunRecord) -> set[str]:
    kernel = run.characteristics
    return {*kernel.operation, *kernel.bottleneck}.intersection(map(normal_tag, kernel.tags))


def shared_symptoms(claim: SpeedClaim, runs: Sequence[RunRecord]) -> list[str]:
    """The finding that called for the technique in every one of the runs, if there is one. A gain depends on it."""
    symptoms = [
        {finding.name for each in run.examples if each.strategy.family == claim.family for finding in each.symptoms}
        & {*run.characteristics.tags}
        for run in runs
    ]
    return sorted(set.intersection(*symptoms))[:1] if claim.pays and symptoms else []
