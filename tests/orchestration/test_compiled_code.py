from contextlib import closing
from dataclasses import replace

import pytest

from teco.commands.report import write_report
from teco.knowledge.store import KnowledgeStore
from teco.orchestration import compiled_code
from teco.orchestration.context import OptimizationContext, SilentObserver
from teco.records.run import journal
from teco.records.run.state import RunState
from tests.report.journals import events, save


@pytest.fixture
def launch(evaluator_for, any_gpu):
    return evaluator_for("softmax", any_gpu).baseline[0].launches[0]


def won_with(launch):
    """A run whose first winner makes that launch."""
    return [
        replace(event, profile=replace(event.profile, launches=(launch,)))
        if isinstance(event, journal.Profiled)
        else event
        for event in events()
    ]


def test_a_winners_ir_goes_from_tritons_cache_to_the_page(launch, tmp_path):
    compiled_code.keep_ir(RunState(won_with(launch)), tmp_path)
    kept = compiled_code.kept_ir(launch, tmp_path)
    assert "tt.func public @softmax_kernel" in kept["ttgir"]
    assert ".entry softmax_kernel" in kept["ptx"]
    assert ".py" not in kept["ttgir"] + kept["ptx"]
    write_report(str(save(tmp_path, won_with(launch))), KnowledgeStore(tmp_path / "store"))
    assert ".entry softmax_kernel" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("change", [dict(cache="on/another/machine"), dict(binary="0" * 16)], ids=["remote", "other"])
def test_only_the_code_that_was_timed_is_kept(launch, tmp_path, change):
    compiled_code.keep_ir(RunState(won_with(replace(launch, **change))), tmp_path)
    assert not (tmp_path / "ir").exists()


def test_long_ir_is_cut_and_says_so(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_code, "MOST_CHARACTERS", 100)
    compiled_code.keep_ir(RunState(won_with(launch)), tmp_path)
    ptx = compiled_code.kept_ir(launch, tmp_path)["ptx"]
    assert len(ptx) < 150
    assert ptx.endswith("more characters were not kept\n")


def test_ir_goes_beside_a_file_that_teco_did_not_write(launch, tmp_path):
    compiled_code.keep_ir(RunState(won_with(launch)), tmp_path)
    [theirs] = tmp_path.glob("ir/*.ptx")
    theirs.write_text("mine")
    with closing(OptimizationContext(save(tmp_path, won_with(launch)), SilentObserver())) as context:
        compiled_code.keep_ir(context, tmp_path)
    assert theirs.read_text() == "mine"
    assert ".entry softmax_kernel" in compiled_code.kept_ir(launch, tmp_path)["ptx"]
    assert theirs.name in context.notes[-1] and "ir_2" in context.notes[-1]
