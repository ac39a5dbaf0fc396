"""What a run's steps are credited with, from real runs on the virtual GPU."""

from dataclasses import replace

import pytest

from teco.evaluation.evaluator import profile_key
from teco.mcp.session import McpSession
from teco.orchestration.context import SilentObserver
from teco.orchestration.examples.credit import Credit
from teco.orchestration.examples.effects import family_shown
from teco.records.run.journal import Leader, Planned, Profiled, RunSettings, Step, Tried, Tuned, Written, read_journal
from teco.records.run.state import RunState
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration
from teco.records.verdict import Verdict
from tests.hardware.test_roofline import profile as with_work
from tests.rewrites import ROOT
from tests.small_kernel import KERNEL, kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

FILLED = KERNEL.replace("torch.empty_like(x)", "torch.zeros_like(x).clone().clone()")
BIG = ("1 << 20", "1 << 24")


@pytest.fixture
def examples_of(around, pool, virtual_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("teco.tools.builtin_strategies.rewrites", lambda *arguments: {})

    def run(file, **candidates):
        session, quiet = McpSession(around.store, pool), SilentObserver()
        run_id = session.inspect(file, RunSettings(gpu=virtual_gpu, trials=2, recall=False), tmp_path, quiet).run_id
        session.tune(run_id, None, None, quiet)
        for name, (family, code) in candidates.items():
            session.submit(run_id, Strategy(name, family, "An idea.", 0.5), code, None, None, quiet)
        session.emit(run_id, quiet)
        session.close()
        return around.store.find_run(run_id)

    return run


def test_each_step_gets_its_own_gain_under_the_name_of_what_it_does(examples_of, around, tmp_path):
    stored = examples_of(
        kernel_file(tmp_path, (KERNEL, FILLED), BIG),
        idle_change=("cheaper_math", FILLED.replace("x * 3", "3 * x").replace("32", "1024")),
        grand_claim=("pipelining", FILLED.replace("32", "2048")),
        wrong_family=("split_reduction", KERNEL),
        broken=("fusion", KERNEL.replace("x * 3", "x * 4")),
    )
    (tuning, idle, renamed, broken), numbers = stored.examples, stored.attempts[2].strategy
    assert (tuning.won, tuning.parent, tuning.diff) == (True, "the original", "")

    assert stored.attempts[1].speedup > 1.5 and stored.attempts[1].outcome == "no_gain"
    assert (idle.won, idle.parent, idle.why) == (False, "the tuned original", "tuning alone gained as much")

    assert (numbers.name, numbers.family) == ("tile sizes", "tile_sizes")

    assert renamed.won and renamed.strategy.family == "remove_host_work"
    assert renamed.gains[0] == pytest.approx(stored.attempts[3].speedup / stored.attempts[0].speedup, rel=0.01)
    assert [each.name for each in renamed.symptoms] == ["needless_traffic"] and "torch_copies" in renamed.structure
    assert "+    out = torch.empty_like(x)" in renamed.diff and "inputs" not in renamed.diff
    assert renamed.configs[0].keys() == {"BLOCK", "num_warps"}

    assert not broken.won and "wrong_values" in broken.why
    assert len(list(around.store.path.glob("examples/*.md"))) == len(stored.examples)
    assert all(len(trial.traits) == 1 for trial in (stored.attempts[0].start, *stored.attempts[0].trials))


@pytest.fixture(scope="module")
def tree():
    """Makes up a run on the replay test's workload. A step is its family, parent, speedup as written, and trials."""
    started = read_journal(ROOT / "tests/orchestration/replay/softmax.journal.jsonl")[0]
    original = started.workload.source

    def times(speedup):
        return tuple(Duration(each.time.ms / speedup, "estimated") for each in started.baseline)

    def grow(*steps, complete=True):
        state = RunState([started])
        for number, (family, parent, written, trials) in enumerate(steps, 1):
            name, source = f"n{number}", f"{original}\n# {number}"
            state.apply(Planned(1, (Step(name, Strategy(family, family, "", 0.5, origin="built_in"), parent),)))
            state.apply(Written(name, source, Verdict("pass")))
            for item, profile, time in zip(started.workload.cases, started.baseline, times(written), strict=True):
                state.apply(Profiled(profile_key(source, item.case), replace(profile, time=time)))
            for index, speedup in enumerate(trials):
                state.apply(Tried(name, {"BLOCK": index}, times(speedup)))
            leader = Leader(source, {}, times(max([written, *trials])))
            state.apply(Tuned(name, (leader,), complete=complete or number > 1))
        return {name: Credit(state, node) for name, node in state.nodes.items()}

    return grow


REWRITE = "single_pass", None, 1.5, [18]


@pytest.mark.parametrize(("trials", "complete"), [([], True), ([1.1], False)])
def test_a_parent_whose_tuning_did_not_finish_is_not_called_tuned(tree, trials, complete):
    example = tree(("tile_sizes", None, 1, trials), REWRITE, complete=complete)["n2"].example()
    assert (example.parent, example.gains[0]) == ("the original", 1.5)


def test_the_original_with_the_winners_numbers_counts_as_its_tuning(tree):
    credits = tree(("tile_sizes", None, 1, [9]), REWRITE, ("tile_sizes", None, 17.5, []))
    assert (credits["n1"].gains[0], credits["n2"].won, credits["n3"].example()) == (17.5, False, None)


def test_more_trials_than_its_parent_had_are_not_a_rewrites_gain(tree):
    steps = ("tile_sizes", None, 1, [9]), REWRITE, ("tile_sizes", "n2", 18, [36])
    assert tree(*steps)["n2"].gains[0] == 2
    assert tree(*steps, ("tile_sizes", "n1", 9, [9]))["n2"].gains[0] == 4


def test_a_very_slow_rewrite_keeps_a_positive_gain(tree):
    assert tree(("tile_sizes", None, 1, [20]), ("single_pass", None, 0.001, [0.001]))["n2"].gains[0] == 0.00005


@pytest.mark.parametrize(("flops", "family"), [(2e9, "skip_work"), (3e9, "other")])
def test_dropping_a_float32_dot_counts_as_skipped_work(flops, family):
    assert family_shown("skip_work", [(with_work(1, fma_dot_flops=3e9), with_work(1, fma_dot_flops=flops))]) == family
