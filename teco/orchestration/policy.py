"""Which branches survive, and which steps are taken. A model's confidence is the prior; measurements overrule it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from teco.evaluation.evaluator import doubtful_guess, profile_key
from teco.hardware.gpus import Gpu
from teco.hardware.roofline import unmasked_share
from teco.records.run.journal import Leader, PassedOver, Step
from teco.records.run.state import Node, RunState
from teco.tools.steering import chance_of_winning

_SAME_LINEAGE = 0.5  # the discount for each step already chosen in a lineage
STILL_GAINING = 1.03  # what more trials, or one more rewrite, must gain for the search to go on from there
_REACHABLE = 0.88  # of a datasheet's peak


@dataclass(frozen=True)
class Beam:
    """The branches that survive an iteration. The rules and the model each keep a beam of their own."""

    built_in: Sequence[Node] = ()
    model: Sequence[Node] = ()  # with every case's leader, whoever wrote it


def prune(state: RunState) -> Beam:
    """The journal records the dropped branches with the next iteration's plan."""
    nodes, width = list(state.nodes.values()), state.settings.beam
    by_model = [node for node in nodes if node.step.strategy.origin == "model"]
    built_in = [node for node in nodes if node.step.strategy.origin != "model"]
    return Beam(survivors(state, built_in, width), survivors(state, by_model, width) + case_leaders(state, nodes))


def case_leaders(state: RunState, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that are best on some case, and faster there than the original."""
    leaders = [state.nodes[name] for name in cases_by_leader(state, nodes) if name]
    return sorted(leaders, key=lambda node: -state.score([node]))


def cases_by_leader(state: RunState, nodes: Sequence[Node]) -> dict[str | None, list[int]]:
    """By the id of the node that is fastest on them. None is the original, where no node beats it."""
    speedups = {node.id: [each or 0.0 for each in state.speedups([node])] for node in nodes}
    cases: dict[str | None, list[int]] = {}
    enough = state.least_speedup * state.started.margin
    for case in range(len(state.baseline)):
        best = max(speedups, key=lambda name: speedups[name][case], default=None)
        cases.setdefault(best if best and speedups[best][case] > enough else None, []).append(case)
    return cases


def fastest_leaders(state: RunState) -> list[tuple[Node, Leader]]:
    """For each case with a gain, the config that gives it."""
    return [*fastest_by_case(state, state.leaders(), state.started.margin).values()]


def fastest_by_case(
    state: RunState, entries: Sequence[tuple[Node, Leader]], least_gain: float
) -> dict[int, tuple[Node, Leader]]:
    gains = [state.best_of([leader.times]) for _, leader in entries]
    return {
        case: next(entry for entry, own in zip(entries, gains, strict=True) if own[case] == gain)
        for case, gain in enumerate(state.best_of([leader.times for _, leader in entries]))
        if gain and gain > state.least_speedup * least_gain
    }


def survivors(state: RunState, nodes: Sequence[Node], beam: int) -> list[Node]:
    """Every case's leader, then the best node of each other lineage, until the beam is full."""
    alive = [node for node in nodes if node.status == "open"]
    kept = case_leaders(state, alive)
    for node in sorted(alive, key=lambda node: -state.score([node])):
        if len(kept) < beam and all(_root(state, other.id) != _root(state, node.id) for other in kept):
            kept.append(node)
    return kept


def worth_more_trials(state: RunState, kept: Sequence[Node]) -> Node | None:
    """The best node, unless it ran out of configs, or more trials have already brought it nothing."""
    best = max(kept, key=lambda node: state.score([node]), default=None)
    if best is None or not 0 < state.trials_of(best) <= len(best.trials):
        return None
    was_continued = any(best in state.tuned_before(node) for node in state.nodes.values())
    before = state.tuned_before(best)
    return None if was_continued or (before and state.score([best]) < STILL_GAINING * state.score(before)) else best


def choose_steps(
    state: RunState, steps: Sequence[Step], count: int, on_passed_over: Callable[[PassedOver], None] = lambda step: None
) -> list[Step]:
    chosen: list[Step] = []
    lineages: Counter[str | None] = Counter()

    def expected_gain(step: Step) -> tuple[float, str]:
        tried = [node for node in state.nodes.values() if node.step.strategy.family == step.strategy.family]
        wins, siblings = sum(map(state.won, tried)), lineages[_root(state, step.parent)]
        belief = chance_of_winning(step.strategy, wins, len(tried))
        parent_score = state.score([state.nodes[step.parent]]) if step.parent else 1.0
        grounds = (
            f"confidence {step.strategy.confidence:.2f}, its family has won {wins} of {len(tried)}, it builds on "
            f"{parent_score:.2f}x {state.started.timing}, chosen steps in its lineage: {siblings}"
        )
        return belief * parent_score * _SAME_LINEAGE**siblings, grounds

    reasons: dict[int, str] = {}
    while len(chosen) < count and (rest := [step for step in steps if step not in chosen]):
        chosen.append(best := max(rest, key=lambda step: expected_gain(step)[0]))
        for step in rest:  # losing to a less confident step needs the reason most
            if steps.index(step) not in reasons or step.strategy.confidence > best.strategy.confidence:
                reasons[steps.index(step)] = (
                    f"less is expected of it ({expected_gain(step)[1]}) "
                    f"than of {best.strategy.name} ({expected_gain(best)[1]})"
                )
        lineages[_root(state, best.parent)] += best.parent is not None
    for step in (step for step in steps if step not in chosen):
        on_passed_over(PassedOver(step.strategy, step.parent, reasons.get(steps.index(step), "the round is full")))
    return chosen


def _root(state: RunState, name: str | None) -> str | None:
    return [*state.lineage(state.nodes[name])][-1].id if name else None


def unclaimed_gains(state: RunState, node: Node) -> dict[int, str]:
    """By case, the guess that kept a gain from being claimed. Only the journal's profiles still show that gain."""
    started, found = state.started, {}
    for leader in node.leaders:
        for case, (item, original) in enumerate(zip(started.workload.cases, started.baseline, strict=False)):
            profile = state.profiles.get(profile_key(leader.source, item.case))
            if profile and (guess := doubtful_guess(profile, original)):
                found[case] = guess
    return found


def share_if_at_roofline(state: RunState, gpu: Gpu, nodes: Iterable[Node]) -> float | None:
    """The worst case's share of its roofline with the nodes' leaders, if no case has room for a gain."""
    speedups = enumerate(state.speedups(nodes))
    share = min(roofline_share(state, gpu, case) * max(each or 0.0, state.least_speedup) for case, each in speedups)
    return share if is_at_roofline(state, share) else None


def roofline_share(state: RunState, gpu: Gpu, case: int) -> float:
    """Of the original."""
    return unmasked_share(gpu, state.started.baseline[case])


def is_at_roofline(state: RunState, share: float) -> bool:
    known = not any(launch.work.guesses for profile in state.started.baseline for launch in profile.launches)
    return known and share * state.started.margin >= _REACHABLE
