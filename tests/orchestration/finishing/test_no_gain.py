"""A run without a gain names its true cause, and no other."""

import dataclasses
from pathlib import Path

import pytest

from teco.hardware.gpus import find_gpu
from teco.orchestration.finishing.no_gain import why_no_gain
from teco.orchestration.optimize import optimize
from teco.records.run import journal
from teco.records.run.state import RunState
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration
from teco.records.verdict import Fault, Verdict
from tests.report.journals import events
from tests.rewrites import kernel_path
from tests.small_kernel import kernel_file
from tests.tools.fake_judge import FakeJudge
from tests.tools.sources import SCALE

WRONG = Fault("wrong_values", "off by 3")
NO_KNOBS = SCALE.replace("128", "n").replace("n):", "n, **options):").replace("=BLOCK)", "=BLOCK, **options)")


def reason(*later, source=SCALE, file="kernel.py", **settings):
    """Of a made-up run with one case that takes 1 ms."""
    judge = FakeJudge(source, [(1000,)])
    started = dataclasses.replace(
        events("measured")[0],
        settings=journal.RunSettings(**settings),
        workload=dataclasses.replace(judge.workload, file=file),
        baseline=judge.profile([source])[0],
        margin=1.1,
    )
    return why_no_gain(RunState([started, *later]), find_gpu("a100"), (), None)


def tuned(*times, verdict=None, faults=()):
    """One strategy, with a trial for each time. The last one that ran leads."""
    step = journal.Step("n1", Strategy("tiles", "tile_sizes", "", 0.5, origin="built_in"), source=SCALE)
    begun = [journal.Planned(1, (step,)), journal.Written("n1", SCALE, verdict or Verdict("pass"))]
    trials = [journal.Tried("n1", {"BLOCK": n}, (ms and Duration(ms, "measured"),)) for n, ms in enumerate(times)]
    given = journal.Leader(SCALE, {}, (Duration(1.0, "measured"),))
    leaders = [
        journal.Leader(SCALE + "#", each.config, each.times) for each in trials if any(each.times) and not faults
    ]
    return begun if verdict else [*begun, *trials, journal.Tuned("n1", tuple(leaders[-1:] or [given]), faults=faults)]


CAUSES = {
    "0 iterations": lambda: reason(iterations=0),
    "trials is 0": lambda: reason(*tuned(), trials=0),
    "comes from the caller": lambda: reason(source=NO_KNOBS),
    "1.05x on (1000,) (measured), is inside the noise margin of 1.10x": lambda: reason(*tuned(0.95)),
    "1 of 1 candidates did not pass": lambda: reason(*tuned(verdict=Verdict("fail", (WRONG,)))),
    "were fastest could not be used: not checked: line 3": lambda: reason(
        *tuned(0.5, faults=(Fault("unsupported", Verdict("unchecked", unreached="line 3").problem),))
    ),
    "were fastest were wrong": lambda: reason(*tuned(0.5, faults=(WRONG,))),
    "2 of 2 trials did not compile": lambda: reason(*tuned(None, None)),
    "failed the full checks": lambda: reason(*tuned(0.5), journal.Rejected("n1", {"BLOCK": 0}, (WRONG,))),
    "did not hold": lambda: reason(*tuned(0.5), journal.Retimed("n1", {"BLOCK": 0}, (None,))),
    "2.00x as fast": lambda: reason(*tuned(0.5)),
    "cannot change scale": lambda: reason(*tuned(1.0), file="caller.py"),
    "model gave no strategy": lambda: reason(*tuned(1.0), model="some-model"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_is_named_alone_with_advice(cause):
    text = CAUSES[cause]()
    assert [other for other in CAUSES if other in text] == [cause]
    assert "What to try: " in text and "roofline" not in text


def test_a_failure_on_a_planted_value_names_it_and_the_way_to_exclude_it():
    fault = Fault("special_values", "off", f"{'q: float16[4], ' * 30}n=4; -inf in whole rows of q")
    text = reason(*tuned(0.5), journal.Rejected("n1", {"BLOCK": 0}, (fault,)))
    assert "if no caller sends -inf in whole rows of q, say so in the spec's `never`" in text


def test_a_config_that_the_full_checks_leave_unchecked_is_told_what_they_missed():
    text = reason(*tuned(0.5), journal.Rejected("n1", {"BLOCK": 0}, (), unreached="line 3"))
    assert "failed the full checks: not checked: line 3" in text


def test_a_patch_that_overrides_the_callers_block_size_says_so(tmp_path, around, small):
    edits = ("scale(x):", "scale(x, BLOCK):"), ("    BLOCK = 32\n", ""), ("(size),)", "(size), 32)")
    result = optimize(kernel_file(tmp_path, *edits), small, around)
    assert result.speedup > 1 and any("ignores the caller's BLOCK" in note for note in result.notes)


def test_a_block_size_that_the_caller_passes_and_the_host_reads_is_named(tmp_path, around, small):
    edits = ("scale(x):", "scale(x, BLOCK):"), ("BLOCK = 32", "assert BLOCK > 1"), ("(size),)", "(size), 1024)")
    text = optimize(kernel_file(tmp_path, *edits), dataclasses.replace(small, trials=1), around).reason
    assert "Only warps and stages could be tuned: BLOCK of scale_kernel" in text and "give it a default" in text


def test_a_config_that_is_passed_by_stars_is_tuned(around, small):
    result = optimize(kernel_path("star_config"), dataclasses.replace(small, trials=1), around)
    assert result.speedup > 2 and result.reason is None


def test_a_descriptor_whose_block_a_hook_sets_is_tuned(around, small):
    result = optimize(kernel_path("tma_prehook"), dataclasses.replace(small, gpu="h100-nvl", trials=1), around)
    assert result.trials == 1 and (result.speedup > 1 or "margin" in result.reason or "is faster" in result.reason)
    (trial,) = RunState(journal.read_journal(Path(result.journal))).nodes["n1"].trials
    assert "BLOCK" in trial.config and all(trial.times)


@pytest.mark.slow
def test_a_paged_kernel_keeps_its_gain_in_a_short_patch(around, small):
    result = optimize(kernel_path("paged"), dataclasses.replace(small, trials=1), around)
    assert result.speedup > 2 and all(case.strategy != "original" for case in result.cases)
    assert Path(result.patch).read_text().count("\n+") <= 1 + 25
