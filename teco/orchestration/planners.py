"""Where steps come from: the built-in rules, and a model when one is named.

The built-in rules see only their own branches, so a model can add to their result but never take from it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from teco.agents.optimizer.strategist import Branch, Brief, Strategist
from teco.evaluation.evaluator import Evaluator
from teco.orchestration import policy
from teco.orchestration.measuring.measurement import original_as_leader
from teco.orchestration.policy import Beam
from teco.records.run.journal import Leader, PassedOver, Step
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import TUNING_FAMILIES, Strategy
from teco.tools.builtin_strategies import builtin_moves, tuning_strategy
from teco.tools.diagnosis import diagnose
from teco.tools.steering import Offer, steered

_MORE_TRIALS = 0.5  # its confidence: after the rewrites that restructure, and before those that polish
# These leave the blocks and the grid as they are, so their trials would mostly repeat those of the plain code.
_POLISHING_FAMILIES = ("mask_elision", "fixed_config", "program_order", "cheaper_math", "fewer_atomics")


@dataclass(frozen=True)
class Proposal:
    """The steps to try in an iteration, and the branches to give up."""

    steps: tuple[Step, ...] = ()  # without ids as yet
    pruned: tuple[str, ...] = ()
    passed_over: tuple[PassedOver, ...] = ()


def built_in_proposal(state: RunState, evaluator: Evaluator, iteration: int, beam: Beam | None = None) -> Proposal:
    """Builds on the fastest branch of each case, or on the original. What promises most on those cases goes first."""
    own = [node for node in state.nodes.values() if node.step.strategy.origin != "model"]
    kept = (beam or policy.prune(state)).built_in
    led = policy.cases_by_leader(state, kept)
    offers = [offer for parent, cases in led.items() for offer in _built_in_steps(state, evaluator, own, parent, cases)]
    room = max(1, state.settings.beam + 1 - iteration)
    ranked, no_gain = list[Offer](), list[PassedOver]()
    for each in sorted(offers, key=lambda offer: -offer.promise):
        step, offer = each.step, each.with_record(state.started.track_records)
        if any(step.strategy == other.step.strategy for other in ranked):  # its first try shows if it gains anywhere
            continue
        polishes = step.strategy.family in _POLISHING_FAMILIES
        if polishes and step.source and len(ranked) < room and not offer.is_hopeless(state.started.timing):
            parent = state.nodes[step.parent].leaders[0] if step.parent else original_as_leader(state)
            if (gain := _gain_over(parent, step.source, led[step.parent], evaluator)) <= policy.STILL_GAINING:
                no_gain.append(_without_gain(state, step, gain, "its parent's numbers"))
                continue
        ranked.append(offer)
    if iteration > 1 and (best := policy.worth_more_trials(state, kept)):
        less = (at for at, offer in enumerate(ranked) if offer.step.strategy.confidence <= _MORE_TRIALS)
        ranked.insert(next(less, len(ranked)), Offer(more_trials(best), weight=sum(state.weights)))
    pruned = tuple(node.id for node in own if node.status == "open" and node not in kept)
    places = min(room, len(ranked))
    # Experience decides at most half of the places, so that a little of it cannot do much harm.
    decided = sum(each.by_experience != "no" for each in state.passed_over)
    most_changes = (sum(node.iteration > 0 for node in own) + places) // 2 - decided
    chosen, by_experience = steered(ranked[:room], ranked[room:], most_changes, state.started.timing)
    reason = f"round {iteration} has room for {room} of the built-in strategies, and those before it promise more"
    waiting = [PassedOver(each.step.strategy, each.step.parent, reason) for each in ranked[room:] if each not in chosen]
    steps = _with_spare_trials(state, [each.step for each in chosen], places - len(chosen), kept)
    return Proposal(tuple(steps), pruned, (*no_gain, *by_experience, *waiting))


def _with_spare_trials(state: RunState, steps: list[Step], skipped: int, kept: Sequence[Node]) -> list[Step]:
    """The trials of skipped steps go to the most promising one, or else to the best branch."""
    if not skipped:
        return steps
    if steps:
        return [replace(steps[0], trials=state.trials_per_step * (1 + skipped)), *steps[1:]]
    unexhausted = [
        node for node in policy.case_leaders(state, kept)[:1] if 0 < state.trials_of(node) <= len(node.trials)
    ]
    return [replace(more_trials(node), trials=state.trials_per_step * skipped) for node in unexhausted]


def _built_in_steps(
    state: RunState, evaluator: Evaluator, own: Sequence[Node], parent_id: str | None, cases: Sequence[int]
) -> Iterator[Offer]:
    """The strategies that the parent lacks, and that have not lost elsewhere."""
    parent = state.nodes.get(parent_id or "")
    source = parent.leaders[0].source if parent else evaluator.workload.source
    # A stored winner has not been tuned in this run. Any other node has, so only rewrites can add to it.
    tuned = parent is not None and parent.iteration > 0
    lineage = [*state.lineage(parent)] if parent else []
    # On code that differs only in numbers, a rewrite would give a program that has been tuned already.
    siblings = [node for node in own if _code_of(state, node.step.parent) is _code_of(state, parent_id)]
    spent = [node for node in own if node in lineage or node in siblings or not state.won(node)]
    used = {node.step.strategy.name for node in spent if node.iteration}
    used |= {each.strategy.name for each in state.passed_over if each.by_experience == "skipped"}
    profiles = evaluator.profile([source])[0]
    findings = diagnose(evaluator.gpu, [profiles[case] for case in cases if profiles[case].time])
    weight = sum(state.weights[case] for case in cases)
    for move in builtin_moves(source, evaluator.workload, profiles, findings):
        if move.strategy.name not in used and not (tuned and move.strategy.family in TUNING_FAMILIES):
            step = Step("", move.strategy, parent_id, None, move.source, _sorted(move.families))
            yield Offer(step, findings, weight)


def _code_of(state: RunState, name: str | None) -> Node | None:
    """The node that wrote it. None is the original."""
    node = state.nodes.get(name or "")
    return node and (state.last_rewrite(node) if node.iteration else node)


def more_trials(node: Node) -> Step:
    """Goes on with the node's tuning."""
    assert node.written is not None
    idea = "go on tuning, first near the best configs"
    strategy = Strategy("more trials", "tile_sizes", idea, _MORE_TRIALS, origin="built_in")
    return Step("", strategy, node.id, None, node.written.source, node.step.knobs)


def small_gain_proposal(state: RunState, evaluator: Evaluator) -> Proposal:
    """One more rewrite for a case's fastest config, if it is faster as it stands. Each is timed once, and not tuned.

    Gains within the margin are no ground for a round, but several of them together can be claimed.
    """
    passed_over: list[PassedOver] = []
    for step, gain in _timed_rewrites(state, evaluator):
        if gain > policy.STILL_GAINING:
            return Proposal((step,), passed_over=tuple(passed_over))
        event = _without_gain(state, step, gain, "the fastest numbers so far")
        if event not in (*state.passed_over, *passed_over):
            passed_over.append(event)
    return Proposal(passed_over=tuple(passed_over))


def _timed_rewrites(state: RunState, evaluator: Evaluator) -> Iterator[tuple[Step, float]]:
    """Each with its largest gain on the cases that its parent wins."""
    tried = {node.step.source for node in state.nodes.values()}
    hopeless = {node.step.strategy.name for node in state.nodes.values() if node.written and not node.passed}
    hopeless |= {each.strategy.name for each in state.passed_over if each.by_experience == "skipped"}
    for parent, leader, cases in _fastest_configs(state):
        profiles = evaluator.profile([leader.source], cases)[0]
        findings = diagnose(evaluator.gpu, [profile for profile in profiles if profile.time])
        used = hopeless | {node.step.strategy.name for node in (state.lineage(parent) if parent else ())}
        for move in builtin_moves(leader.source, evaluator.workload, profiles, findings):
            if not (move.strategy.family in TUNING_FAMILIES or move.strategy.name in used or move.source in tried):
                step = Step("", move.strategy, parent.id if parent else None, source=move.source, trials=0)
                yield step, _gain_over(leader, move.source, cases, evaluator)


def _gain_over(parent: Leader, source: str, cases: Sequence[int], evaluator: Evaluator) -> float:
    """The largest among the cases, or 0 if it runs on none."""
    pairs = zip(cases, evaluator.profile([source], cases)[0], strict=True)
    return max((old / new.time for case, new in pairs if new.time and (old := parent.times[case])), default=0.0)


def _without_gain(state: RunState, step: Step, gain: float, numbers: str) -> PassedOver:
    outcome = f"it gains at most {gain:.2f}x {state.started.timing}" if gain else "it does not run"
    return PassedOver(step.strategy, step.parent, f"with {numbers}, {outcome}")


def _fastest_configs(state: RunState) -> Iterator[tuple[Node | None, Leader, list[int]]]:
    """With the cases that each wins. The rules' own go first, so that a model's lead takes nothing from them."""
    every = state.leaders()
    own = [entry for entry in every if all(n.step.strategy.origin != "model" for n in state.lineage(entry[0]))]
    for entries in [own] if own == every else [own, every]:
        fastest = policy.fastest_by_case(state, entries, policy.STILL_GAINING)
        winners = [fastest.get(case, (None, original_as_leader(state))) for case in range(len(state.baseline))]
        for node, leader in {each[1].source: each for each in winners}.values():
            yield node, leader, [case for case, (_, other) in enumerate(winners) if other.source == leader.source]


def fallback_proposal(state: RunState) -> Proposal:
    """Where other block sizes failed the checks, the original's own may still gain from warps and stages."""
    own = [node for node in state.nodes.values() if node.iteration and node.step.strategy.origin == "built_in"]
    strategy = tuning_strategy("warps_and_stages", 0.5)
    was_tried = any(node.step.strategy.name == strategy.name for node in own)
    faulted = [node for node in own if node.rejections or (node.tuned and node.tuned.faults)]
    if was_tried or not any(node.step.strategy.family == "tile_sizes" for node in faulted):
        return Proposal()
    source = state.started.workload.source
    return Proposal((Step("", strategy, None, None, source, (strategy.family,), trials=state.trials_per_step),))


def model_proposal(
    state: RunState, agent: Strategist, brief: Brief, iteration: int, beam: Beam | None = None
) -> Proposal:
    width = state.settings.beam
    nodes = list(state.nodes.values())
    written = [node for node in nodes if node.step.strategy.origin == "model"]
    if not written:
        return Proposal(tuple(Step("", strategy) for strategy in agent.propose(brief, width)))
    leaders = policy.case_leaders(state, nodes)
    kept = (beam or policy.prune(state)).model
    decisions = agent.review(brief, [_branch(state, node, node in kept) for node in nodes], width + 1)
    steps = [Step("", each.strategy, each.branch, each.donor) for each in decisions if each.strategy]
    doubted = {each.branch for each in decisions if each.action == "prune"} - {node.id for node in leaders}
    pruned = [node.id for node in written if node.status == "open" and (node not in kept or node.id in doubted)]
    passed_over: list[PassedOver] = []
    chosen = policy.choose_steps(state, steps, width, passed_over.append)
    return Proposal(tuple(chosen), tuple(pruned), tuple(passed_over))


def repair_steps(state: RunState) -> dict[int, tuple[Step, ...]]:
    """By iteration: one step for each of the model's rewrites that failed the full checks, unless it is a repair."""
    repaired = {node.step.repairs for node in state.nodes.values()}
    steps: dict[int, tuple[Step, ...]] = {}
    for node in state.nodes.values():
        failed = node.rejections and node.rejections[0].faults and not node.rejections[0].passed_before
        if failed and node.step.strategy.origin == "model" and not node.step.repairs and node.id not in repaired:
            step = replace(node.step, donor=None, source=None, repairs=node.id)
            steps[node.iteration] = (*steps.get(node.iteration, ()), step)
    return steps


def _branch(state: RunState, node: Node, can_deepen: bool) -> Branch:
    return Branch(
        id=node.id,
        parent=node.step.parent,
        strategy=node.step.strategy,
        source=node.leaders[0].source if node.leaders else node.written.source if node.written else None,
        speedups=tuple(state.speedups([node])) if node.leaders else None,
        timing=state.started.timing,
        findings=node.tuned.findings if node.tuned else (),
        fault=node.fault,
        can_deepen=can_deepen,
        last_words=node.written.last_words if node.written else "",
        dead_ends=node.written.dead_ends if node.written else (),
    )


def _sorted(families: frozenset[str] | None) -> tuple[str, ...] | None:
    return None if families is None else tuple(sorted(families))
