"""The model's loop of editing and measuring, through the real evaluator."""

import dataclasses
import re
from pathlib import Path

import pytest

from teco.orchestration.optimize import optimize, resume
from teco.records.run.journal import read_journal
from teco.records.run.state import RunState
from tests import scripted_server as scripted
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")


def block(old, new, **words):
    return scripted.calls(("edit_text", {"edits": [{"old": f"BLOCK = {old}", "new": f"BLOCK = {new}"}], **words}))


def test_a_revision_that_an_outage_cut_short_is_made_on_resume_and_its_twin_is_not_tuned(tmp_path, around, small):
    is_down = True

    def script(request):
        if request.task == "propose":
            return scripted.proposes(*map(scripted.strategy, ["wider", "twin", "one_too_many"]))
        if request.strategy == "twin":
            return block(32, 16) if request.step == 1 else scripted.calls(("finish", {}))
        return [
            block(32, 64),
            scripted.calls(("read_code", {"kernel": "scale_kernel", "form": "ptx"})),
            scripted.fails(400) if is_down else block(64, 1024, name="much_wider"),
            scripted.calls(("finish", {})),
        ][request.step - 1]

    with scripted.ScriptedServer(script) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url, beam=2, trials=1, recall=False)
        settings = dataclasses.replace(settings, revisions=3)
        first = optimize(kernel_file(tmp_path), settings, around)
        is_down, asked = False, len(server.requests)
        second = resume(first.run_id, lambda old: old, around)

    start, measured, listing = [each.text for each in server.requests[:asked] if each.strategy == "wider"]
    assert "scale_kernel grid [32768, 1, 1]" in start and "This Triton has" in start
    assert re.search(r"[\d.]+x the code before.*\n.*registers.*occupancy \d+%", measured)
    assert "The tuner's trials" in measured and "st.global" in listing
    assert any("the model did not revise wider" in note for note in first.notes)
    assert server.requests[asked].step == 3  # the two before it came from the journal

    state = RunState(read_journal(Path(second.journal)))
    wider, twin = (node for node in state.nodes.values() if node.proposed.origin == "model")
    assert (wider.step.strategy.name, "BLOCK = 1024" in wider.written.source) == ("much_wider", True)
    assert all(not leader.source.count("BLOCK = 32") for leader in wider.leaders) and state.won(wider)
    assert not twin.trials and any(f"{twin.id} is the same program as" in note for note in second.notes)
    assert "one_too_many" in [each.strategy.name for each in state.passed_over]


def test_a_built_in_rewrite_that_compiles_to_the_same_code_is_not_tuned_again(tmp_path, around, small, monkeypatch):
    monkeypatch.setattr("teco.orchestration.planners._POLISHING_FAMILIES", ())  # or it gets no place in the round
    never = "    if BLOCK == 3:\n        tl.atomic_add(out_ptr, 1.0)\n    x = tl.load"
    settings = dataclasses.replace(small, beam=3, trials=2, recall=False)
    result = optimize(kernel_file(tmp_path, ("    x = tl.load", never)), settings, around)
    nodes = {node.step.strategy.name: node for node in RunState(read_journal(Path(result.journal))).nodes.values()}
    assert nodes["tile sizes"].trials and not nodes["relaxed atomics"].trials


def test_the_model_is_told_why_a_trial_has_no_time(tmp_path, around, small):
    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("fussy"))
        edit = {"old": "    at = ", "new": '    tl.static_assert(BLOCK == 32, "one size only")\n    at = '}
        return scripted.calls(("edit_text", {"edits": [edit]}) if request.step == 1 else ("finish", {}))

    with scripted.ScriptedServer(script) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url, trials=3, revisions=1)
        optimize(kernel_file(tmp_path), dataclasses.replace(settings, recall=False), around)
    measured = [each.text for each in server.requests if each.strategy == "fussy"][1]
    assert re.search(r"n/a \(compile_error: .*one size only", measured, re.DOTALL)
    assert "- as written: 1.00x" in measured
    assert re.search(r"about [\d.]+ ms: the rate of starting programs \d\d%, ", measured)
