"""Work that failed is taken up again: after the full checks, an outage of the model, or a full disk."""

import dataclasses
import resource
import shutil
from pathlib import Path

import pytest

from teco.evaluation.evaluator import Evaluator
from teco.orchestration.context import SilentObserver
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import DiskFullError
from teco.records.run.journal import Planned, RunSettings, Verified, read_journal
from teco.records.run.state import RunState
from teco.records.verdict import Fault, Verdict
from tests import scripted_server as scripted
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

WIDER = ("BLOCK = 32", "BLOCK = 1024")
RARELY_WRONG = ("x * 3", "tl.where(size == 129, x, x * 3)")


@pytest.mark.slow
def test_outages_are_made_up_for_and_a_rewrite_that_fails_the_full_checks_is_repaired(tmp_path, around, small):
    down = ["propose", "write", "repair"]  # each fails in one attempt at the run

    def script(request):
        task = "repair" if request.attempt > 1 else request.task
        if down[:1] == [task]:
            return scripted.fails(400)
        answered.append(task)
        if task == "repair":
            assert "size_dependent" in request.text
            return scripted.edits(RARELY_WRONG[::-1])
        return scripted.edits(WIDER, RARELY_WRONG) if task == "write" else scripted.proposes(scripted.strategy("wider"))

    answered, file = [], kernel_file(tmp_path)
    with scripted.ScriptedServer(script) as server:
        result = optimize(file, dataclasses.replace(small, model=server.model, base_url=server.url, trials=0), around)
        for missed in ("plan iteration 1", "write wider", "repair wider"):
            [note] = [note for note in result.notes if note.startswith("the model did not")]
            assert (missed in note, result.speedup) == (True, 1.0)
            down.pop(0)
            result = resume(result.run_id, lambda old: old, around)

    assert answered == ["propose", "write", "repair"]
    assert result.cases[0].strategy == "wider" and "129" not in Path(result.module).read_text()
    assert not any("the model did not" in note for note in result.notes)
    _, first, repair = RunState(read_journal(Path(result.journal))).nodes.values()
    assert repair.step.repairs == first.id
    attempts = [each for each in around.store.find_run(result.run_id).attempts if each.strategy.origin == "model"]
    outcomes = [(each.outcome, each.mistakes[0].fault.kind, each.mistakes[0].repaired) for each in attempts]
    assert outcomes == [("failed", "size_dependent", False), ("won", "size_dependent", True)]

    replayed = optimize(file, RunSettings(), around, replay=result.run_id)
    assert Path(replayed.module).read_text() == Path(result.module).read_text()


def test_a_full_disk_names_the_path_records_no_verdict_and_leaves_a_run_to_resume(tmp_path, around, small, monkeypatch):
    class FillsTheScratchFolder(SilentObserver):
        def event(self, event, state):
            if isinstance(event, Planned) and event.steps:
                patch.setattr("shutil.disk_usage", lambda path: usage._replace(free=0))

    class FillsTheJournal(SilentObserver):
        def event(self, event, state):
            resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + 10, limits[1]))

    usage, limits = shutil.disk_usage(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    filling = dataclasses.replace(around, observer=FillsTheScratchFolder())
    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match=r"no space left.* --resume .*journal"):
        optimize(kernel_file(tmp_path), dataclasses.replace(small, trials=0), filling)
    journal = Path(around.store.find_run("latest").journal)
    assert not any(isinstance(event, Verified) for event in read_journal(journal))

    saved = journal.read_bytes()
    try:
        with pytest.raises(DiskFullError, match=f"cannot write to {journal}: .* is saved"):
            resume("latest", lambda old: old, dataclasses.replace(around, observer=FillsTheJournal()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert journal.read_bytes() == saved
    assert resume("latest", lambda old: old, around).stopped is None
    assert RunState(read_journal(journal)).nodes["n1"].leaders


@pytest.mark.usefixtures("unwidened")
@pytest.mark.parametrize("failing", ["quick", "full"])
def test_warps_are_tuned_alone_once_other_block_sizes_fail_the_checks(failing, tmp_path, around, small, monkeypatch):
    verify = Evaluator.verify

    def only_the_given_block(evaluator, source, tier="quick", extra=()):
        if tier == failing and "BLOCK = 32\n" not in source:
            return Verdict("fail", (Fault("special_values", "the result depends on the block"),))
        return verify(evaluator, source, tier, extra)

    monkeypatch.setattr(Evaluator, "verify", only_the_given_block)
    file = kernel_file(tmp_path, ("BLOCK=BLOCK)", "BLOCK=BLOCK, num_warps=32)"))
    result = optimize(file, dataclasses.replace(small, trials=2), around)
    assert [case.strategy for case in result.cases] == ["warps and stages"] and result.speedup > 1.25
