"""--max-minutes bounds every stage. The clock stands still or jumps, so that nothing here waits for it."""

import dataclasses
import time
import types
from pathlib import Path

import pytest

from teco.evaluation.runner.deadline import Deadline, OutOfTimeError
from teco.orchestration.context import SilentObserver
from teco.orchestration.entry_points import with_every_entry
from teco.orchestration.finishing import finisher
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import TecoError
from teco.records.run.journal import Rejected, Tuned, read_journal
from tests.small_kernel import SECOND_ENTRY, kernel_file

LIMIT = 6000  # seconds


class Clock(SilentObserver):
    """Jumps to a time of the run at the first status or kind of event that has one."""

    def __init__(self, monkeypatch, jumps):
        self.jumps, self.ahead, self.seen = jumps, 0.0, []
        began = time.monotonic()
        moved = types.SimpleNamespace(monotonic=lambda: began + self.ahead)
        for module in ("evaluation.runner.deadline", "orchestration.budget"):
            monkeypatch.setattr(f"teco.{module}.time", moved)

    def status(self, text):
        self.seen.append(text)
        self.ahead = next((self.jumps.pop(key) for key in list(self.jumps) if str(key) in text), self.ahead)

    def event(self, event, state):
        self.ahead = self.jumps.pop(type(event), self.ahead)


def run(tmp_path, around, small, clock):
    settings = dataclasses.replace(small, max_minutes=LIMIT / 60, trials=1, iterations=2)
    return optimize(kernel_file(tmp_path), settings, dataclasses.replace(around, observer=clock))


def test_a_limit_before_the_search_is_an_error_that_names_it(tmp_path, around, small, monkeypatch):
    with pytest.raises(TecoError, match="limit of 100 minutes was reached before the search"):
        run(tmp_path, around, small, Clock(monkeypatch, {"timing the original": 2 * LIMIT}))


def test_a_plain_result_is_secured_before_guards_are_widened(tmp_path, around, small, monkeypatch):
    clock = Clock(monkeypatch, {Tuned: LIMIT - 40, "other dtypes": 2 * LIMIT})
    result = run(tmp_path, around, small, clock)
    assert (result.stopped, result.speedup > 1.25) == ("the limit of 100 minutes was reached", True)
    assert any("not widened" in note for note in result.notes) and "checking the emitted module" in clock.seen


def test_widening_that_takes_longer_than_expected_gives_way_to_a_plain_result(tmp_path, around, small, monkeypatch):
    clock = Clock(monkeypatch, {"other dtypes": LIMIT - 40, "trying": 2 * LIMIT})  # the second is the second try's
    result = run(tmp_path, around, small, clock)
    assert not clock.jumps and result.speedup > 1.25 and any("not widened" in note for note in result.notes)


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.slow
def test_what_the_plain_result_loses_is_not_lost_to_the_full_one(tmp_path, around, small, monkeypatch, is_resumed):
    is_dispatched = False

    def confirm_gain(evaluator, module, case, real=finisher.confirm_gain):
        nonlocal is_dispatched
        is_dispatched |= (is_slow := "_choose_scale" in module)
        return dataclasses.replace(real(evaluator, module, case), host_us=(500, 600 if is_slow else 500))

    monkeypatch.setattr(finisher, "confirm_gain", confirm_gain)
    if is_resumed:
        late = dataclasses.replace(around, observer=Clock(monkeypatch, {"other dtypes": 11 * 60}))
        first = optimize(kernel_file(tmp_path), dataclasses.replace(small, trials=1), late)
        assert first.speedup == 1 and "takes that back" in first.reason
        result = resume(first.run_id, lambda old: dataclasses.replace(old, max_minutes=60), around)
    else:
        result = run(tmp_path, around, small, Clock(monkeypatch, {Tuned: LIMIT - 40}))
    assert is_dispatched and result.speedup > 1.25 and result.configs
    assert not any("takes that back" in note or "in a copy" in note for note in result.notes)


@pytest.mark.slow
def test_without_a_limit_slow_last_checks_give_the_plain_result(tmp_path, around, small, monkeypatch):
    clock = Clock(monkeypatch, {"other dtypes": 11 * 60})
    settings = dataclasses.replace(small, trials=1)
    gradients = ("inputs(size)", "inputs(size, grad=False)"), ("randn(size)", "randn(size, requires_grad=grad)")
    file = kernel_file(tmp_path, *gradients, then="checks = [dict(size=64, grad=True)]")
    result = optimize(file, settings, dataclasses.replace(around, observer=clock))
    assert (result.stopped, result.speedup > 1.25) == (None, True)
    assert "x.requires_grad" in Path(result.module).read_text()  # no untimed backward pass is compiled for it
    assert any("not done after 10 minutes" in note for note in result.notes)
    again = resume(result.run_id, lambda old: dataclasses.replace(old, max_minutes=60), around)
    assert again.speedup > 1.25 and not any("not widened" in note for note in again.notes)


@pytest.mark.slow
def test_checks_that_the_limit_stops_reject_nothing(tmp_path, around, small, monkeypatch, unwidened):
    result = run(tmp_path, around, small, Clock(monkeypatch, {"checking the emitted module": 2 * LIMIT}))
    assert (result.speedup, result.patch) == (1.0, None) and "before the last checks ended" in result.reason
    assert not any(isinstance(event, Rejected) for event in read_journal(tmp_path / result.journal))
    assert resume(result.run_id, lambda old: dataclasses.replace(old, max_minutes=None), around).speedup > 1.25


def test_a_gain_is_secured_in_the_time_of_later_entry_points(tmp_path, around, small, monkeypatch, unwidened):
    clock = Clock(monkeypatch, {Tuned: LIMIT / 2 - 40, "checking the emitted module": 0.7 * LIMIT})
    settings = dataclasses.replace(small, max_minutes=LIMIT / 60, trials=1)
    around = dataclasses.replace(with_every_entry(around), observer=clock)
    result = optimize(kernel_file(tmp_path, spec=SECOND_ENTRY), settings, around)
    assert not clock.jumps and result.cases[0].ms < result.cases[0].baseline_ms


def test_a_running_job_is_stopped(tmp_path, around, small, monkeypatch):
    monkeypatch.setattr("teco.orchestration.opening.deadline_of", lambda *_: Deadline(time.monotonic() + 1))
    with pytest.raises(TecoError, match="before the search"):
        optimize(kernel_file(tmp_path, then="import time\ntime.sleep(1e6)"), small, around)
    with pytest.raises(OutOfTimeError):
        around.pool.until(Deadline(time.monotonic() + 0.1)).run_command(["sleep", "1e6"], tmp_path, seconds=1e6)


@pytest.mark.slow
def test_an_original_that_compiles_slowly_is_timed_on_fewer_recorded_calls(
    tmp_path, around, small, monkeypatch, unwidened
):
    monkeypatch.setattr("teco.evaluation.opening._SHARE_FOR_TIMING", 0.0)
    monkeypatch.setattr(around.pool, "width", 1)
    file = kernel_file(
        tmp_path, spec="", then="for size in (1 << 16, 1 << 22, 1 << 18): scale(torch.randn(size).cuda())"
    )
    result = optimize(file, dataclasses.replace(small, max_minutes=100, trials=1), around)
    smallest, largest = result.cases
    assert str(1 << 16) in smallest.case and str(1 << 22) in largest.case and largest.baseline_ms > 1.25 * largest.ms
    assert any("only 2 of 3 calls are timed" in note for note in result.notes)
    again = resume(result.run_id, lambda old: dataclasses.replace(old, max_minutes=None), around)
    # The blocks of a timing are shuffled, so the virtual clock rounds differently each time.
    for new, old in zip(again.cases, result.cases, strict=True):
        assert dataclasses.asdict(new) == pytest.approx(dataclasses.asdict(old))
