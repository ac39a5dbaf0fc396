"""Gives each step of a run the credit for what it changed, and none for the tuning that came with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from teco.knowledge.schema import WorkedExample
from teco.knowledge.structure import structure_of
from teco.orchestration.examples.diffs import changes_only_numbers, essential_diff
from teco.orchestration.examples.effects import effects, family_shown
from teco.orchestration.examples.trials import launched_config
from teco.orchestration.measuring.measurement import fastest_on, original_as_leader, profiles_of
from teco.orchestration.policy import unclaimed_gains
from teco.records.profile import CaseProfile, Finding
from teco.records.run.journal import Leader
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import FAMILIES, TUNING_FAMILIES, Strategy
from teco.records.text import gist, one_line

# What these built-in rewrites gain does not depend on the numbers, so it shows before any tuning.
_GAIN_AT_ONCE = ("mask_elision", "remove_host_work", "fewer_atomics", "fixed_config", "pipelining")


class Credit:
    """One written node beside its parent."""

    def __init__(self, state: RunState, node: Node) -> None:
        assert node.written is not None
        self._state, self._node = state, node
        self._parent = state.nodes.get(node.step.parent or "")
        self._start = next(iter(self._parent.leaders if self._parent else ()), None) or original_as_leader(state)
        self._source = node.written.source or self._start.source
        same_code = self._same_code(node)
        self._earlier = same_code[: [each.id for each in same_code].index(node.id)]  # whose tuning it goes on with
        is_tuning = state.last_rewrite(node) is not node
        self._rivals = self._earlier if is_tuning else self._same_code(self._parent)
        # More trials count only if the parent had as many, or they would be credited to the rewrite.
        is_fair = is_tuning or _trials(same_code) <= _trials(self._rivals)
        self._own = same_code if is_fair and not self._earlier else [node]

    @cached_property
    def strategy(self) -> Strategy:
        """Under the name of what the code does, whatever its author called it."""
        strategy, workload = self._node.step.strategy, self._state.started.workload
        if strategy.origin != "model" or not self._node.leaders:
            return strategy
        if changes_only_numbers(workload, self._start.source, self._source):
            return replace(strategy, name="tile sizes", family="tile_sizes", idea=FAMILIES["tile_sizes"])
        sources = [self._source, *(leader.source for leader in self._node.leaders)]
        family = family_shown(strategy.family, [pair for source in sources for pair in self._launches(source)])
        if family == strategy.family:
            return strategy
        idea = f"{FAMILIES[family].capitalize()}. Its author proposed: {strategy.idea}"
        return replace(strategy, name=family.replace("_", " "), family=family, idea=idea)

    @cached_property
    def gains(self) -> tuple[float | None, ...]:
        """By case: its best config over the best of its parent's code. None where no gain may be claimed."""
        state, node = self._state, self._node
        before = [max(each or 1.0, state.least_speedup) for each in state.speedups(self._rivals)]
        gains = [new and new / old for new, old in zip(state.speedups(self._own), before, strict=True)]
        shows_at_once = self.strategy.origin == "built_in" and self.strategy.family in _GAIN_AT_ONCE
        only_it_was_tuned = self._rewrites and node.trials and not self._parent_is_tuned
        if only_it_was_tuned or (shows_at_once and not any(map(self._is_gain, self._direct))):
            gains = [each and min(each, direct or 1.0) for each, direct in zip(gains, self._direct, strict=True)]
        unclaimed = unclaimed_gains(state, node)
        return tuple(None if case in unclaimed else gain and float(f"{gain:.4g}") for case, gain in enumerate(gains))

    @property
    def won(self) -> bool:
        return any(map(self._is_gain, self.gains))

    @property
    def only_confirms(self) -> bool:
        """Finishing times the original with a winner's numbers. Those belong to the tuning before, if there was any."""
        return bool(self._earlier and not self._node.trials and self._node.step.strategy.origin == "built_in")

    def example(self) -> WorkedExample | None:
        """None if the step shows nothing: it was not judged, or only went on tuning, or tuning gained nothing."""
        state, node = self._state, self._node
        is_judged = any(self.gains) and not unclaimed_gains(state, node) if node.leaders else bool(node.fault)
        if not (self.won or (is_judged and self._rewrites)) or self._earlier:
            return None
        findings = self._parent.tuned.findings if self._parent and self._parent.tuned else state.started.findings
        symptoms = tuple(each for each in findings if self.strategy.family in each.families)
        leaders = [leader for each in self._own for leader in each.leaders]
        best = [fastest_on(state, leaders, case)[0] for case in range(len(self.gains))] if node.leaders else []
        return WorkedExample(
            node=node.id,
            strategy=replace(self.strategy, expects=(), advice=()),
            won=self.won,
            parent=self._parent_in_words(),
            symptoms=symptoms,
            structure=structure_of(self._start.source, profiles_of(state, self._start.source)),
            effects=self._effects(best),
            diff=essential_diff(state.started.workload, self._start.source, self._source) if self._rewrites else "",
            gains=self.gains if best else (),
            configs=tuple(launched_config(state, leader, case) for case, leader in enumerate(best)),
            why="" if self.won else self._why_not(symptoms),
        )

    @property
    def _rewrites(self) -> bool:
        return self.strategy.family not in TUNING_FAMILIES

    @property
    def _parent_is_tuned(self) -> bool:
        """A stored winner was tuned by its own run."""
        return any(each.tuned and each.tuned.complete and (each.trials or not each.iteration) for each in self._rivals)

    @cached_property
    def _direct(self) -> list[float | None]:
        """By case, the gain as it was written, before any tuning."""
        times = (profile.time for profile in profiles_of(self._state, self._source))
        return [old / new if old and new else None for old, new in zip(self._start.times, times, strict=True)]

    def _same_code(self, node: Node | None) -> list[Node]:
        """The nodes that differ from it, or from the original, only in numbers."""
        state = self._state
        rewrite = node and state.last_rewrite(node)
        return [each for each in state.nodes.values() if state.last_rewrite(each) is rewrite]

    def _launches(self, source: str) -> list[tuple[CaseProfile, CaseProfile]]:
        pairs = zip(profiles_of(self._state, self._start.source), profiles_of(self._state, source), strict=True)
        return [(old, new) for old, new in pairs if old.time and new.time]

    def _effects(self, best: Sequence[Leader]) -> tuple[str, ...]:
        """On the case where it did best. A rewrite is taken as it was written, so that tuning plays no part."""
        if not best:
            return ()
        case = max(range(len(best)), key=lambda each: self.gains[each] or 0.0)
        sources = self._start.source, self._source if self._rewrites else best[case].source
        old, new = (profiles_of(self._state, source)[case] for source in sources)
        return effects(old, new) if old.time and new.time else ()

    def _is_gain(self, ratio: float | None) -> bool:
        return (ratio or 0.0) > self._state.started.margin

    def _parent_in_words(self) -> str:
        rewrite = self._parent and self._state.last_rewrite(self._parent)
        code = f"result of {one_line(self._state.described(rewrite).name, 80)}" if rewrite else "original"
        return f"the tuned {code}" if self._parent_is_tuned else f"the {code}"

    def _why_not(self, symptoms: Sequence[Finding]) -> str:
        node = self._node
        if node.fault and not node.leaders:
            return f"it failed the checks ({node.fault.kind}: {gist(node.fault.message)})"
        if any(map(self._is_gain, self._direct)):
            return "tuning alone gained as much"
        if not symptoms:
            return "the diagnosis did not call for it"
        after = [finding.name for finding in node.tuned.findings] if node.tuned else []
        if symptoms[0].name in after:
            return f"the symptom, {symptoms[0].name}, remains"
        return f"the symptom went, but {after[0]} limits it then" if after else "the symptom went, and cost little"


def _trials(nodes: Sequence[Node]) -> int:
    return sum(len(node.trials) for node in nodes)
