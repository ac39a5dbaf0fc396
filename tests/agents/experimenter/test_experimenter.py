from dataclasses import replace

import pytest

from teco.agents.experimenter.agent import compare_case, conclude
from teco.commands.learning.experiment import experiment
from teco.commands.learning.experiment_choice import OpenHypotheses
from teco.commands.learning.reflect_and_learn import LearningServices
from teco.evaluation.opening import EvaluatorSetup
from teco.evaluation.timing.statistics import Gain
from teco.knowledge.claims import Conditions, Evidence, Hypothesis
from teco.records.errors import InputError
from teco.records.profile import Finding
from tests import scripted_server as scripted
from tests.agents.scripted_models import with_model
from tests.command_line import gpu_flag, teco, teco_json
from tests.knowledge.samples import run
from tests.orchestration.pretend_gpu import PretendCard
from tests.small_kernel import kernel_file

WIDER = Hypothesis(text="Wide blocks are faster.", source="a test", factor="block", control=32, treatment=1024)
NO_FILL = Hypothesis(text="Fills are slow.", source="a test", factor="no zero-fill")
FILLED = ("empty_like", "zeros_like"), ("BLOCK = 32", "BLOCK = 1024")


def changed_lines(result):
    return [line[0] + line[1:].strip() for line in result.diff.splitlines()[2:] if line[0] in "+-"]


@pytest.mark.slow
def test_a_knob_is_estimated_once_and_then_measured_on_the_same_kernel(store, pool, virtual_gpu, tmp_path, monkeypatch):
    store.add_hypothesis(replace(WIDER, text="For other kernels.", conditions=Conditions(("matmul",))))
    path = store.add_hypothesis(WIDER)
    result = experiment(LearningServices(store, pool=pool), kernel_file(tmp_path, ("= 32", "= 256")), gpu=virtual_gpu)
    assert (result.hypothesis, result.verdict, result.timing) == (path, "supported", "estimated")
    assert changed_lines(result) == ["-BLOCK = 32", "+BLOCK = 1024"]
    assert store.hypotheses()[path].reason.startswith("estimated, not measured")
    recorded = store.find_run(result.run_id)
    assert (recorded.kind, recorded.attempts[0].outcome, recorded.winners) == ("experiment", "won", ())
    assert recorded.cases[0].baseline.ms == result.cases[0].control_ms

    with pytest.raises(InputError, match=r"(?s)tagged matmul.*only a real GPU"):
        experiment(LearningServices(store, pool=pool), None, gpu=virtual_gpu)

    monkeypatch.setattr("teco.evaluation.verification.verifier.sanitize", lambda *arguments: None)
    measured = experiment(LearningServices(store, pool=PretendCard(pool)), None)
    assert (measured.verdict, measured.estimate_error) == ("supported", None)
    assert measured.cases[0].speedup_interval[0] > 1.03
    assert [each.timing for each in store.hypotheses()[path].evidence] == ["estimated", "measured"]


def test_an_estimate_refutes_nothing_that_was_measured(store, pool, virtual_gpu, tmp_path):
    evidence = (Evidence(note="elsewhere", timing="measured", speedup=1.2),)
    path = store.add_hypothesis(replace(WIDER, control=1024, treatment=32, verdict="supported", evidence=evidence))
    result = experiment(LearningServices(store, pool=pool), kernel_file(tmp_path), gpu=virtual_gpu, hypothesis=path)
    assert (result.verdict, store.hypotheses()[path].verdict) == ("refuted", "supported")
    assert [each.supports for each in store.hypotheses()[path].evidence] == [True, False]


@pytest.mark.slow
def test_a_built_in_rewrite_from_the_command_line(store, any_gpu, tmp_path):
    store.add_hypothesis(NO_FILL)
    file = kernel_file(tmp_path, *FILLED, ("1 << 20", "1 << 24"))
    result = teco_json("experiment", file, *gpu_flag(any_gpu), "--knowledge", store.path, cwd=tmp_path)
    assert result["timing"] == ("estimated" if any_gpu else "measured")
    assert (result["verdict"], result["factor"]) == ("supported", "no zero-fill")
    assert "empty_like" in store.find_run(result["run_id"]).winners[0].source


def test_a_model_writes_the_treatment_and_may_change_nothing_else(store, pool, virtual_gpu, tmp_path):
    store.add_hypothesis(replace(NO_FILL, factor="allocate without clearing", family="remove_host_work"))

    def script(request):
        if request.attempt == 1:
            return scripted.edits(("zeros_like", "empty_like"), ("BLOCK = 1024", "BLOCK = 2048"))
        assert "it changes BLOCK" in request.text
        return scripted.edits(("BLOCK = 2048", "BLOCK = 1024"))

    with with_model(store, script, pool) as (learning, requests):
        result = experiment(learning, kernel_file(tmp_path, *FILLED), gpu=virtual_gpu)
    assert changed_lines(result) == ["-out = torch.zeros_like(x)", "+out = torch.empty_like(x)"]
    assert (result.verdict, len(requests)) == ("supported", 2)
    assert store.find_run(result.run_id).cost.dollars == result.usage.dollars > 0


def test_a_wrong_treatment_decides_nothing(store, pool, virtual_gpu, tmp_path):
    path = store.add_hypothesis(replace(NO_FILL, factor="fewer multiplications"))

    def script(request):
        return scripted.edits(("x * 3", "x")) if request.attempt == 1 else scripted.gives_up()

    with with_model(store, script, pool) as (learning, _):
        result = experiment(learning, kernel_file(tmp_path), gpu=virtual_gpu)
    assert (result.verdict, result.cases, store.hypotheses()[path].evidence) == ("undecided", (), ())
    recorded = store.find_run(result.run_id)
    assert recorded.attempts[0].outcome == "failed"
    assert OpenHypotheses.of(store, None).objection(path, recorded) == "it has been tried on this kernel"


def test_a_model_is_not_asked_again_for_what_it_gave_up_on(store, pool, virtual_gpu, tmp_path):
    path = store.add_hypothesis(replace(NO_FILL, factor="fewer dots"))
    with with_model(store, lambda request: scripted.gives_up(), pool) as (learning, requests):
        for complaint in ("wrote no treatment", "could not write its treatment before"):
            with pytest.raises(InputError, match=complaint):
                experiment(learning, kernel_file(tmp_path), gpu=virtual_gpu)
    assert (len(requests), store.hypotheses()[path].verdict) == (1, "open")


@pytest.mark.parametrize(
    "intervals, spread, margin, verdict",
    [
        ([(1.1, 1.2)], 1.01, None, "supported"),
        ([(1.1, 1.2)], 1.15, None, "undecided"),
        ([(0.8, 0.9)], 1.01, None, "refuted"),
        ([(0.99, 1.01)], 1.01, None, "refuted"),
        ([(0.95, 1.1)], 1.01, None, "undecided"),
        ([(1.3, 1.3), (1.0, 1.0)], 1.0, 1.2, "supported"),
        ([(1.3, 1.3), (0.7, 0.7)], 1.0, 1.2, "undecided"),
        ([(1.15, 1.15)], 1.0, 1.2, "undecided"),
        ([(1.0, 1.0)], 1.0, 1.2, "undecided"),
    ],
)
def test_verdicts_keep_the_searchs_margins(intervals, spread, margin, verdict):
    cases = [compare_case("a case", Gain(sum(each) / 2, 1.0, each, spread), margin) for each in intervals]
    conclusion, reason = conclude(cases, margin)
    assert (conclusion, reason.startswith("estimated")) == (verdict, margin is not None)


def test_doubt_the_diagnosis_and_cost_order_the_hypotheses(store):
    sure = store.add_hypothesis(replace(WIDER, text="sure", confidence=0.99))
    costly = store.add_hypothesis(replace(NO_FILL, text="costly", factor="something new"))
    plain = store.add_hypothesis(WIDER)
    needed = store.add_hypothesis(replace(NO_FILL, family="remove_host_work"))
    store.add_hypothesis(replace(WIDER, text="settled by a person", verdict="refuted"))
    findings = [Finding("needless_fill", "", ("remove_host_work",), 0.6)]
    assert OpenHypotheses.of(store, None).ranked(findings) == [needed, plain, costly, sure]


def test_an_earlier_kernel_is_opened_at_the_entry_point_that_its_run_had(store, tmp_path):
    store.add_hypothesis(WIDER)
    file = kernel_file(tmp_path)
    for name in ("forward", "backward"):
        store.record_run(run(name, file=str(file), target=name))

    def targets(wanted):
        return {
            each.target
            for each in OpenHypotheses.of(store, None).earlier_kernels(
                EvaluatorSetup(file, target=wanted), has_model=False
            )
        }

    assert (targets(None), targets("backward")) == ({"forward", "backward"}, {"backward"})


def test_the_commands_say_what_is_needed(store, tmp_path):
    def complaint(*arguments):
        done = teco(*arguments, "--knowledge", store.path, cwd=tmp_path)
        assert done.returncode == 2 and "Traceback" not in done.stderr
        return done.stderr

    assert "`teco learn` makes some" in complaint("experiment")
    assert "no file or folder" in complaint("learn", "absent.md")
    path = store.add_hypothesis(WIDER)
    store.record_run(run(file=str(tmp_path / "deleted.py")))
    with pytest.raises(InputError, match="name a kernel file"):
        experiment(LearningServices(store), None)
    with pytest.raises(InputError, match=f"did you mean {path}"):
        experiment(LearningServices(store), None, hypothesis="wide-blocks-are-faster")
    assert teco_json("reflect", "--knowledge", store.path, cwd=tmp_path)["runs"] == 1
