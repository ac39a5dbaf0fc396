import dataclasses
from types import SimpleNamespace

import pytest

from teco.hardware.gpus import DEFAULT_GPU
from teco.orchestration import policy
from teco.orchestration.planners import built_in_proposal
from teco.records.calls import Call
from teco.records.profile import CaseProfile
from teco.records.run import journal
from teco.records.run.state import RunState
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration
from teco.records.verdict import Verdict
from teco.records.workload import Case, Target, TimedCase, Workload
from teco.tools.builtin_strategies import BuiltinStrategy
from tests.hardware.test_roofline import profile


def step(name, family="other", confidence=0.5, parent=None):
    return journal.Step(name, Strategy(name, family, "", confidence), parent)


def tree(*nodes):
    """Each node is a step and its times on two cases, on which the original takes 1 ms."""
    cases = tuple(TimedCase(Case(str(index), "cases", index), Call(())) for index in range(2))
    workload = Workload("k.py", "", Target("f", ()), "spec", cases)
    baseline = (CaseProfile("", Duration(1.0, "measured")),) * 2
    state = RunState(
        [journal.Started("r", "", journal.RunSettings(), workload, "a100", "measured", "3.6", baseline, 1.03)]
    )
    for each, times in nodes:
        leader = journal.Leader(each.id, {}, tuple(Duration(ms, "measured") for ms in times))
        state.apply(journal.Planned(1, (each,)))
        state.apply(journal.Written(each.id, each.id, Verdict("pass")))
        state.apply(journal.Tuned(each.id, (leader,)))
    return state


def test_each_regimes_leader_and_another_lineage_survive():
    state = tree(
        (step("a"), (0.6, 0.6)),
        (step("a-left", parent="a"), (0.2, 2.0)),
        (step("a-right", parent="a"), (2.0, 0.5)),
        (step("b"), (0.9, 0.9)),
        (step("c"), (1.5, 1.5)),
    )
    assert [node.id for node in policy.survivors(state, list(state.nodes.values()), 3)] == ["a-left", "a-right", "b"]


def test_measurements_overrule_confidence():
    state = tree((step("a", "fusion"), (0.5, 0.5)), *((step(name, "persistent"), (1.2, 1.2)) for name in "bc"))
    bold, modest = step("bold", "persistent", 0.9), step("modest", "fusion", 0.4)
    assert policy.choose_steps(tree(), [modest, bold], 1) == [bold]
    assert policy.choose_steps(state, [modest, bold], 1) == [modest]


def test_steps_are_spread_over_lineages():
    state = tree((step("a"), (0.5, 0.5)), (step("b"), (0.6, 0.6)))
    steps = [step("a1", parent="a"), step("a2", parent="a"), step("b1", parent="b")]
    assert [each.id for each in policy.choose_steps(state, steps, 2)] == ["a1", "b1"]


def test_tiles_that_a_mask_discards_do_not_end_the_search():
    def share(unmasked):
        original = profile(1000, ms=1.1, tensor_flops=312e9, dot_bits=16, unmasked=unmasked)
        state = RunState([dataclasses.replace(tree().started, baseline=(original,))])
        return policy.share_if_at_roofline(state, DEFAULT_GPU, ())

    assert share(1.0) > 0.9
    assert share(0.5) is None


def test_a_causal_mask_spares_neither_the_bytes_nor_the_launch():
    for original in (
        profile(2e9, ms=1.1, tensor_flops=1e9, dot_bits=16, unmasked=0.5),
        profile(8, 0.0042, unmasked=0.1),
    ):
        state = RunState([dataclasses.replace(tree().started, baseline=(original,))])
        assert policy.roofline_share(state, DEFAULT_GPU, 0) > 0.85


def test_a_narrow_window_may_spare_bytes_too():
    original = profile(2e9, ms=1.1, tensor_flops=1e9, dot_bits=16, unmasked=0.1)
    state = RunState([dataclasses.replace(tree().started, baseline=(original,))])
    assert policy.share_if_at_roofline(state, DEFAULT_GPU, ()) is None


def test_a_more_confident_step_is_passed_over_only_with_the_reason():
    state = tree((step("a", "fusion"), (0.5, 0.5)), *((step(name, "persistent"), (1.2, 1.2)) for name in "bc"))
    passed_over = []
    policy.choose_steps(state, [step("modest", "fusion", 0.4), step("bold", "persistent", 0.9)], 1, passed_over.append)
    [bold] = passed_over
    assert bold.strategy.name == "bold"
    assert "its family has won 0 of 2" in bold.reason.partition("than of modest")[0]


def test_tuning_goes_on_while_it_gains():
    def continued(*times):
        state = tree()
        state.settings = dataclasses.replace(state.settings, trials=1)
        for number, ms in enumerate(times):
            strategy = Strategy(f"tuning {number}", "tile_sizes", "", 0.5, origin="built_in")
            each = journal.Step(f"n{number}", strategy, f"n{number - 1}" if number else None, source="code")
            took = (Duration(ms, "measured"),) * 2
            state.apply(journal.Planned(number + 1, (each,)))
            state.apply(journal.Written(each.id, "code", Verdict("pass")))
            state.apply(journal.Tried(each.id, {"BLOCK": number}, took))
            state.apply(journal.Tuned(each.id, (journal.Leader("code", {}, took),)))
        assert {state.described(each).name for each in state.nodes.values()} == {"tuning 0"}
        node = policy.worth_more_trials(state, policy.prune(state).built_in)
        return node and node.id

    assert (continued(1.0), continued(0.8, 0.5)) == ("n0", "n1")
    assert (continued(0.8, 0.8), continued(0.8, 0.79)) == (None, None)


def test_built_in_rewrites_build_on_each_cases_leader_and_on_the_original(monkeypatch):
    def built_in(name, parent=None):
        return journal.Step(name, Strategy(name, "other", f"Do {name}", 0.5, origin="built_in"), parent)

    def moves(source, *_):
        names = {"": ["split", "online"], "split": ["fuse"], "fuse": []}[source]
        return [BuiltinStrategy(built_in(name).strategy, name, None) for name in names]

    monkeypatch.setattr("teco.orchestration.planners.builtin_moves", moves)
    state = tree((built_in("split"), (0.1, 1.0)))
    timed = [state.started.baseline]
    evaluator = SimpleNamespace(workload=state.started.workload, gpu=DEFAULT_GPU, profile=lambda _: timed)
    steps = built_in_proposal(state, evaluator, 2).steps
    assert {(each.parent, each.strategy.name) for each in steps} == {("split", "fuse"), (None, "online")}

    state = tree((built_in("split"), (0.1, 1.0)), (built_in("fuse", "split"), (0.05, 1.0)))
    both = state.described(state.nodes["fuse"])
    assert (both.name, both.idea) == ("split + fuse", "Do split; Do fuse")


@pytest.mark.parametrize(("gain", "tried"), [(1.02, ["reshape"]), (1.1, ["polish"])])
def test_a_rewrite_that_only_polishes_gets_trials_if_it_gains_as_it_stands(gain, tried, monkeypatch):
    strategies = [Strategy("polish", "mask_elision", "", 0.9, origin="built_in"), Strategy("reshape", "other", "", 0.1)]
    moves = [BuiltinStrategy(each, each.name, None) for each in strategies]
    monkeypatch.setattr("teco.orchestration.planners.builtin_moves", lambda *_: moves)
    state = tree()
    state.settings = dataclasses.replace(state.settings, beam=1)

    def profile(sources, cases=None):
        factor = gain if sources == ["polish"] else 1.0
        timed = state.started.baseline
        return [[dataclasses.replace(each, time=Duration(each.time.ms / factor, each.time.timing)) for each in timed]]

    evaluator = SimpleNamespace(workload=state.started.workload, gpu=DEFAULT_GPU, profile=profile)
    proposal = built_in_proposal(state, evaluator, 1)
    assert [step.strategy.name for step in proposal.steps] == tried
    assert ("it gains at most 1.02x" in proposal.passed_over[0].reason) == (gain < 1.03)
