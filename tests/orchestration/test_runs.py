import dataclasses
import os
from pathlib import Path

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.deadline import OutOfTimeError
from teco.evaluation.timing.confirmation import confirm_gains
from teco.evaluation.verification.sanitizer import sanitize
from teco.llm.spending import Spending
from teco.orchestration.context import SilentObserver
from teco.orchestration.optimize import confirm, optimize, resume
from teco.records.errors import InputError, UncheckableError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import ObserveJob
from teco.records.run.journal import RunSettings, read_journal
from teco.records.run.state import RunState
from tests import scripted_server as scripted
from tests.orchestration.pretend_gpu import PretendCard
from tests.small_kernel import SPEC, kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

WIDER = ("BLOCK = 32", "BLOCK = 1024")


@pytest.fixture
def on_a_card(around, monkeypatch):
    monkeypatch.setattr("teco.evaluation.verification.verifier.sanitize", lambda *arguments: None)
    monkeypatch.setenv("TECO_NCU", "/no/such/ncu")
    return lambda **options: dataclasses.replace(around, pool=PretendCard(around.pool, **options))


def one_rewrite(*edits):
    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("[bold]wider\x1b[2J"))
        return scripted.edits(*edits) if request.task == "write" else scripted.decides(scripted.prune("n1"))

    return scripted.ScriptedServer(script)


def with_model(settings, server, **changes):
    return dataclasses.replace(settings, model=server.model, base_url=server.url, **changes)


def test_no_improvement_still_gives_a_module(tmp_path, around, small):
    result = optimize(kernel_file(tmp_path, ("1 << 20", "16")), small, around)
    assert (result.speedup, result.patch, result.cases[0].strategy) == (1.0, None, "original")
    assert "def scale(x)" in Path(result.module).read_text()
    assert around.store.find_run(result.run_id).winners == ()


@pytest.mark.parametrize(
    "reply",
    [
        scripted.fails(500),
        scripted.truncated(scripted.with_usage(scripted.says("def"), None)),
    ],
    ids=["500", "truncated"],
)
def test_a_useless_model_costs_nothing_of_the_built_in_result(reply, tmp_path, around, small):
    file, cold = kernel_file(tmp_path), dataclasses.replace(small, recall=False, trials=2)
    with scripted.ScriptedServer(lambda request: reply) as server:
        result = optimize(file, with_model(cold, server), around)
    assert any("the model did not plan" in note for note in result.notes)
    assert result.speedup == pytest.approx(result.tuning_speedup)
    assert result.speedup > 1.5


def test_estimates_for_an_original_that_goes_out_of_bounds_come_with_a_warning(tmp_path, around, small):
    file = kernel_file(tmp_path, ("x * 3", "x * 3 + tl.where(at < size, 0.0, tl.load(x_ptr + size))"))
    result = optimize(file, dataclasses.replace(small, iterations=0), around)
    assert any("may crash on a GPU" in note for note in result.notes)


def test_a_model_that_stalls_is_given_up_after_the_timeout(tmp_path, around, small):
    with scripted.ScriptedServer(lambda request: scripted.stalls()) as server:
        result = optimize(kernel_file(tmp_path), with_model(small, server, timeout=1.0, trials=2), around)
    assert any("the model did not plan" in note for note in result.notes)
    assert result.speedup > 1.5


@pytest.mark.slow
def test_a_budget_stops_the_calls_and_resume_with_a_larger_one_goes_on(tmp_path, around, small):
    around = dataclasses.replace(around, spending=(bench := Spending()))
    with one_rewrite(WIDER) as server:
        settings = with_model(small, server, trials=0, price="0,10000", max_cost=2.0, reply_tokens=100, recall=False)
        first = optimize(kernel_file(tmp_path), settings, around)
        assert (first.stopped, first.speedup) == ("the limit of $2 was reached", 1.0)
        assert [request.task for request in server.requests] == ["propose"]
        second = resume(first.run_id, lambda old: dataclasses.replace(old, max_cost=50.0), around)
        assert [request.task for request in server.requests][:2] == ["propose", "write"]
    assert second.speedup > 1.5
    assert bench.spent.dollars == pytest.approx(second.usage.dollars) and second.usage.dollars > first.usage.dollars
    assert "\x1b" not in Path(second.module).read_text()

    replayed = optimize(tmp_path / "kernel.py", RunSettings(), around, replay=second.run_id)
    assert (replayed.speedup, replayed.usage.tokens) == (pytest.approx(second.speedup), 0)


@pytest.mark.slow
def test_a_second_run_tunes_on_from_the_stored_winner(tmp_path, around, small):
    file, one_trial = kernel_file(tmp_path), dataclasses.replace(small, trials=1)
    first, second = (optimize(file, one_trial, around) for _ in range(2))
    stored, tuned = RunState(read_journal(Path(second.journal))).nodes.values()
    assert (stored.step.strategy.origin, tuned.step.parent, len(tuned.trials)) == ("store", stored.id, 1)
    assert second.tuning_speedup == pytest.approx(second.speedup)
    assert second.speedup > 0.999 * first.speedup > 1.5
    assert f"{stored.id} is a stored winner, from run {first.run_id} of 20" in "".join(second.notes)
    assert str(stored.step.strategy.provenance).endswith("by built-in strategies")


def test_ctrl_c_during_the_last_checks_still_gives_the_result(tmp_path, around, small):
    class Impatient(SilentObserver):
        pressed = False

        def status(self, text):
            if text == "checking the emitted module" and not self.pressed:
                self.pressed = True
                raise KeyboardInterrupt

    impatient = dataclasses.replace(around, observer=Impatient())
    result = optimize(kernel_file(tmp_path), dataclasses.replace(small, trials=1), impatient)
    assert (result.interrupted, result.speedup > 1.5) == (True, True)


def test_credentials_and_extra_fields_stay_out_of_the_journal_and_are_asked_for_again(tmp_path, around, small):
    with one_rewrite(WIDER) as server:
        settings = with_model(small, server, iterations=0, extra_body='{"user": "secret"}')
        settings = dataclasses.replace(settings, base_url=server.url.replace("//", "//me:secret@"))
        result = optimize(kernel_file(tmp_path), settings, around)
    assert "secret" not in Path(result.journal).read_text().replace(str(tmp_path), "")
    with pytest.raises(InputError, match=r"--base-url.*give it again"):
        resume(result.run_id, lambda old: old, around)
    with pytest.raises(InputError, match=r"--extra-body.*give it again"):
        resume(result.run_id, lambda old: dataclasses.replace(old, base_url=server.url), around)


def test_a_cost_limit_needs_a_price(tmp_path, around, small):
    with one_rewrite(WIDER) as server, pytest.raises(InputError, match="--price"):
        optimize(kernel_file(tmp_path), with_model(small, server, max_cost=1.0), around)


def test_out_of_time_is_said_and_a_changed_file_cannot_be_resumed(tmp_path, around, small):
    result = optimize(kernel_file(tmp_path), dataclasses.replace(small, max_minutes=0), around)
    assert (result.stopped, result.trials) == ("the limit of 0 minutes was reached", 0)
    assert result.reason.startswith("The search stopped early: the limit of 0 minutes") and "--resume" in result.reason
    kernel_file(tmp_path, ("x * 3", "x * 4"))
    with pytest.raises(InputError, match="has changed"):
        resume(result.run_id, lambda settings: settings, around)


def test_the_search_stops_at_the_roofline(tmp_path, around, small):
    result = optimize(kernel_file(tmp_path, WIDER, ("1 << 20", "1 << 28")), small, around)
    assert "of the roofline" in result.stopped and result.reason.startswith("The original is already at")
    assert result.trials == 0


def test_an_original_with_nothing_to_compare_is_not_searched(tmp_path, around, small):
    with pytest.raises(UncheckableError, match="could not tell a wrong result"):
        optimize(kernel_file(tmp_path, ("x * 3", "x * 0")), small, around)


def test_the_specs_tests_gate_the_result(tmp_path, around, small):
    file = kernel_file(tmp_path, then="tests = '! grep -q _scale_con[f]ig kernel.py'")
    result = optimize(file, dataclasses.replace(small, trials=1), around)
    assert result.speedup == 1.0 and "the module that held it did not pass" in result.reason
    assert any("the spec's tests fail" in note for note in result.notes)


def test_cases_that_ncu_has_no_time_for_are_noted(tmp_path, small, on_a_card, monkeypatch):
    def too_slow(*arguments, **options):
        raise OutOfTimeError

    monkeypatch.setattr("teco.orchestration.opening.Ncu.profile", too_slow)
    result = optimize(kernel_file(tmp_path), dataclasses.replace(small, iterations=0), on_a_card())
    assert any("left ncu room for 0 of 1 cases" in note for note in result.notes)


@pytest.mark.slow
def test_confirm_measures_the_shortlist_as_a_new_run(tmp_path, around, small, on_a_card):
    estimated = optimize(
        kernel_file(tmp_path, then="def reference(x):\n    return x * 3"), dataclasses.replace(small, trials=2), around
    )
    card = on_a_card()
    measured = confirm(estimated.run_id, card)
    [case] = measured.cases
    assert (measured.timing, measured.estimate_error) == ("measured", None)
    assert 1.03 < case.speedup_interval[0] < case.baseline_ms / case.ms < case.speedup_interval[1]
    assert case.host_us == 23.0
    assert case.torch_reference_ms > 0
    assert sum("ncu" in note for note in measured.notes) == 1
    assert not any("real GPU" in line for line in measured.not_checked)
    on_card = [probe for job in card.pool.real_jobs if isinstance(job, ObserveJob) for probe in job.probes]
    assert any(probe.inputs.case.sizes == {"size": 1 << 20} and not probe.dry for probe in on_card)
    assert {run.timing for run in around.store.runs()} == {"estimated", "measured"}


@pytest.mark.slow
def test_a_gain_that_does_not_hold_when_timed_again_is_not_claimed(tmp_path, on_a_card):
    card = on_a_card(gains_hold=False)
    result = optimize(kernel_file(tmp_path), RunSettings(iterations=1, beam=1, trials=1), card)
    assert (result.speedup, result.patch) == (1.0, None)
    assert any("did not hold" in note for note in result.notes)
    assert all(attempt.outcome != "won" for attempt in card.store.find_run(result.run_id).attempts)


def test_confirm_needs_a_real_gpu(tmp_path, around, small):
    run = optimize(kernel_file(tmp_path), dataclasses.replace(small, iterations=0), around)
    with pytest.raises(UncheckableError, match="needs a real"):
        confirm(run.run_id, around, gpu=small.gpu)


@pytest.mark.gpu
def test_confirm_on_a_real_gpu(tmp_path, around, small):
    estimated = optimize(kernel_file(tmp_path, ("1 << 20", "1 << 24")), small, around)
    measured = confirm(estimated.run_id, around)
    assert measured.timing == "measured"
    assert measured.cases[0].speedup_interval[0] > 1.03


def test_the_sanitizers_complaint_becomes_a_fault(tmp_path, pool, monkeypatch):
    """A stand-in for the tool, which complains in the real one's words about any source with `stray` in it."""
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(
        "#!/bin/sh\ngrep -q stray request.json && printf '========= Invalid __global__ write of size 4 bytes\\n"
        "=========     at scale_kernel+0x70 in kernel.py:10\\n'\nexit 0\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path)), pool=PretendCard(pool)) as evaluator:
        probes = [Probe(Inputs(evaluator.workload.cases[0].case))]
        fault = sanitize(evaluator.harness, "# stray", probes)
        assert (fault.kind, "scale_kernel+0x70" in fault.message) == ("out_of_bounds", True)
        assert sanitize(evaluator.harness, "# clean", probes) == "compute-sanitizer could not run it"


def test_a_run_that_allowed_lower_precision_cannot_go_on_without(tmp_path, around, small):
    lenient = dataclasses.replace(small, iterations=0, allow_lower_precision=True)
    run = optimize(kernel_file(tmp_path), lenient, around).run_id
    with pytest.raises(InputError, match="allowed lower precision"):
        resume(run, lambda settings: dataclasses.replace(settings, allow_lower_precision=False), around)


def test_the_original_is_not_confirmed_with_the_config_that_another_case_chose(tmp_path, pool, virtual_gpu):
    configs = "[triton.Config({'BLOCK': block}, num_warps=1) for block in (32, 512)]"
    file = kernel_file(
        tmp_path,
        ("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"),
        ("[(triton.cdiv(x.numel(), BLOCK),)]", "[lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)]"),
        (", BLOCK=BLOCK", ""),
        ("[dict(size=1 << 20)]", "[dict(size=32), dict(size=1 << 22)]"),
    )
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        assert [profile.launches[0].constants["BLOCK"] for profile in evaluator.baseline] == [32, 512]
        confirmed = confirm_gains(evaluator, evaluator.workload.source)
    assert confirmed[1].gain.original_ms == pytest.approx(evaluator.baseline[1].time.ms, rel=0.01)


def test_a_rewrite_that_only_ties_with_tuning_is_left_out(tmp_path, around, small):
    with one_rewrite(("    tl.store(", "    x = x\n    tl.store("), ("BLOCK = 32", "BLOCK = 64")) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url)
        result = optimize(kernel_file(tmp_path), settings, around)
    state = RunState(read_journal(Path(result.journal)))
    assert all(state.won(node) for node in state.nodes.values()) and len(state.nodes) == 2
    assert result.cases[0].strategy == "tile sizes"
    assert (tmp_path / "teco-out" / ".gitignore").is_file()


def test_a_spec_in_place_of_its_kernel_file_is_named_as_one(tmp_path, around, small):
    kernel_file(tmp_path, spec="")
    (tmp_path / "kernel_spec.py").write_text(SPEC)
    with pytest.raises(InputError, match=r"is a spec. Name its kernel file, .*kernel\.py"):
        optimize(tmp_path / "kernel_spec.py", small, around)
