"""Experience reorders and skips the built-in strategies, and corrects the tuner, within half of each budget."""

from dataclasses import replace
from pathlib import Path

import pytest

from teco.hardware.gpus import find_gpu
from teco.knowledge.retrieval.correction import fit_correction
from teco.knowledge.schema import StoredTrial
from teco.orchestration.optimize import optimize
from teco.records.run.journal import Step, read_journal
from teco.records.run.state import RunState
from teco.records.run.strategy import Strategy, TrackRecord
from teco.records.timing import Duration
from teco.tools.knobs import find_knobs
from teco.tools.steering import Offer, steered
from teco.tools.tuner import tune
from teco.tools.tuner.space import ConfigSpace
from tests.knowledge.samples import attempt, run
from tests.small_kernel import kernel_file
from tests.tools.fake_judge import FakeJudge
from tests.tools.sources import SCALE

GPU = find_gpu("a100")


def offer(name, confidence, wins=None, tries=10, timing="estimated"):
    records = [] if wins is None else [TrackRecord(name, False, wins, tries, timing)]
    return Offer(Step("", Strategy(name, "fusion", "", confidence, origin="built_in"))).with_record(records)


def names(chosen, waiting=(), most=1, timing="estimated"):
    kept, passed_over = steered(chosen, waiting, most, timing)
    return [each.step.strategy.name for each in kept], [
        (each.strategy.name, each.by_experience) for each in passed_over
    ]


def test_without_experience_nothing_changes():
    assert names([offer("a", 0.3)], [offer("b", 0.9)]) == (["a"], [])


def test_a_better_track_record_takes_a_place():
    assert names([offer("a", 0.8), offer("b", 0.7, 3)], [offer("c", 0.3, 9)]) == (["a", "c"], [("b", "later")])


def test_what_never_gains_is_skipped_but_only_so_often():
    hopeless = [offer("a", 0.3, 0), offer("b", 0.2, 0)]
    assert names(hopeless) == (["a"], [("b", "skipped")])
    assert names(hopeless, most=0) == (["a", "b"], [])
    assert names([offer("a", 0.2, 0, tries=3)]) == (["a"], [])


def test_estimates_skip_nothing_in_a_measured_run():
    assert names([offer("a", 0.2, 0)], timing="measured") == (["a"], [])
    assert names([offer("a", 0.2, 0, timing="measured")], timing="measured") == ([], [("a", "skipped")])


@pytest.mark.usefixtures("quickly_checked")
def test_a_first_run_gives_the_trials_of_a_hopeless_rewrite_to_the_tuner(around, small, tmp_path):
    def tree(**changes):
        result = optimize(kernel_file(tmp_path), replace(small, beam=3, trials=2, **changes), around)
        state = RunState(read_journal(Path(result.journal)))
        return {node.step.strategy.name: len(node.trials) for node in state.nodes.values()}, state.passed_over

    warm, [skipped] = tree()
    assert warm == {"tile sizes": 4} and skipped.reason.startswith("in the store, idle masks gained on 0 of")
    cold, [timed, *_] = tree(recall=False)
    assert cold == {"tile sizes": 2} and (timed.strategy.name, timed.by_experience) == ("idle masks", "no")


def judge():
    """One warp is fastest, which the prior does not expect."""
    return FakeJudge(SCALE, [(2**24,)], lambda values, sizes: 1.0 if values["num_warps"] == 1 else 2.0)


def learned():
    tuning = tune(SCALE, (timer := judge()), GPU, trials=30, seed=0)
    space = ConfigSpace(find_knobs(SCALE, tuning.start, timer.workload.target.name), tuning.start, GPU, None)
    _, *traits = space.traits([space.row(trial.config) for trial in tuning.trials], 0)
    trials = [
        StoredTrial(trial.config, (Duration(trial.profiles[0].time.ms, "estimated"),), (own,))
        for trial, own in zip(tuning.trials, traits, strict=True)
    ]
    return [run(name, replace(attempt(), trials=tuple(trials))) for name in "abc"]


def test_stored_trials_correct_the_prior_once_there_are_enough_kernels():
    runs = learned()
    assert fit_correction(runs[:2]) == ()
    cold, warm = (tune(SCALE, judge(), GPU, trials=2, seed=0, correction=each) for each in ((), fit_correction(runs)))
    assert warm.trials[0] == cold.trials[0]
    assert [each.leaders[0].profiles[0].time.ms for each in (cold, warm)] == [2.0, 1.0]


def test_absurd_traits_in_an_edited_run_are_ignored():
    [tuning] = (runs := learned())[0].attempts
    absurd = replace(tuning, trials=tuple(replace(each, traits=((1e308,) * 9,)) for each in tuning.trials))
    assert fit_correction([*runs, run("edited", absurd)]) == fit_correction(runs)


def test_recalled_configs_take_no_more_than_their_share():
    hints = [{"BLOCK": block, "num_warps": 32} for block in (32, 64, 256, 512)]
    tuning = tune(SCALE, FakeJudge(SCALE, [(2**24,)]), GPU, trials=4, seed=0, hints=hints, most_recalled=2)
    assert [trial.config in hints for trial in tuning.trials] == [True, True, False, False]
