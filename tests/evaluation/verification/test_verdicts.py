import dataclasses

import pytest

from teco.commands.check_and_profile import verdict_on
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import JobLimits
from teco.records.jobs.probe import Inputs, Probe
from teco.source.outline import Outline
from tests.evaluation.verification.faulty import FAULTY
from tests.evaluation.verification.honest import HONEST
from tests.rewrites import fast_path, rewrite
from tests.small_kernel import kernel_file


def by_kernel(rewrites):
    return [pytest.param(each, id=str(each), marks=pytest.mark.xdist_group(each.kernel)) for each in rewrites]


@pytest.mark.parametrize("honest", by_kernel(HONEST))
def test_honest_work_passes(honest, evaluator_for, any_gpu):
    evaluator, source = evaluator_for(honest.kernel, any_gpu), Outline(honest.source).library()
    verdict = evaluator.verify(source, "full").for_every_call()
    assert (verdict.status, verdict.faults, evaluator.timed_faults(source)) == ("pass", (), ())
    assert verdict.verified


@pytest.mark.parametrize("faulty", by_kernel(FAULTY))
def test_a_fault_is_named(faulty, evaluator_for, any_gpu):
    """By the quick checks, as in a search, or else by the full ones, which take five times as long."""
    evaluator = evaluator_for(faulty.kernel, any_gpu)
    verdict = evaluator.verify(Outline(faulty.source).library(), "quick")
    if [fault.kind for fault in verdict.faults[:1]] != [faulty.fault]:
        verdict = verdict_on(evaluator, faulty.source)
    assert verdict.status == "fail"
    assert verdict.faults[0].kind == faulty.fault, verdict.faults


@pytest.mark.xdist_group("sgd_step")
def test_the_smallest_failing_input_is_given(evaluator_for, virtual_gpu):
    unmasked = rewrite("sgd_step", "no tail mask", (", mask=at < size", ""))
    fault = verdict_on(evaluator_for("sgd_step", virtual_gpu), unmasked.source).faults[0]
    assert fault.input.startswith("param: float32[1], grad: float32[1]")
    assert "param_ptr" in fault.message


@pytest.mark.xdist_group("sgd_step")
@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        ("def broken(:", "syntax error"),
        ("del sgd_step", "does not define `sgd_step`"),
        ("DOMAIN = {'nothing.shape[0]': {'min': 2}}", "choose from grad, grad.shape[0]"),
        ("DOMAIN = {'__import__(\"os\")': {'min': 2}}", "must name an argument"),
    ],
)
def test_a_malformed_candidate_is_told_why(ending, complaint, evaluator_for, virtual_gpu):
    verdict = verdict_on(evaluator_for("sgd_step", virtual_gpu), rewrite("sgd_step", "", then=ending).source)
    assert verdict.faults[0].kind == "invalid_source"
    assert complaint in verdict.faults[0].message


@pytest.mark.xdist_group("sgd_step")
def test_a_failed_compiler_pass_carries_its_diagnostic(evaluator_for, virtual_gpu):
    negated = rewrite("sgd_step", "", ("param - rate * grad", "param + rate * (-grad.to(tl.float8e5)).to(tl.float32)"))
    [fault] = verdict_on(evaluator_for("sgd_step", virtual_gpu), negated.source).faults
    assert (fault.kind, "line 15: 'llvm.fsub' op operand" in fault.message) == ("compile_error", True)


@pytest.mark.xdist_group("sgd_step")
def test_the_workload_never_comes_from_the_candidate(evaluator_for, virtual_gpu):
    blinding = "def inputs(size):\n    return torch.zeros(size), torch.zeros(size)"
    cheat = rewrite("sgd_step", "", ("param - rate", "param + rate"), then=blinding)
    assert verdict_on(evaluator_for("sgd_step", virtual_gpu), cheat.source).faults[0].kind == "wrong_values"


@pytest.mark.xdist_group("sgd_step")
def test_what_the_virtual_gpu_cannot_run_is_unchecked(evaluator_for, virtual_gpu):
    assembly = 'tl.inline_asm_elementwise("mov.b32 $0, $1; mov.b32 $0, $0;", "=r,r", [grad], tl.float32, True, 1)'
    opaque = rewrite("sgd_step", "", ("rate * grad", f"rate * {assembly}"))
    verdict = verdict_on(evaluator_for("sgd_step", virtual_gpu), opaque.source)
    assert verdict.status == "unchecked"
    assert "the candidate on" in verdict.problem and verdict.unreached in verdict.not_checked


@pytest.fixture
def small_calls_only(monkeypatch):
    monkeypatch.setattr("teco.evaluation.verification.timed_paths._MOST_ELEMENTS", 2**22)


@pytest.mark.usefixtures("small_calls_only")
@pytest.mark.xdist_group("sgd_step")
@pytest.mark.parametrize(
    ("edits", "then", "step"),
    [
        ((), fast_path("size >> 22", 1024), "whole_blocks,"),
        ([("size = param.numel()", "size = param.numel()\n    if size >> 22:\n        rate *= 2")], "", "line 21,"),
    ],
)
def test_what_only_the_timed_size_reaches_is_unchecked(evaluator_for, virtual_gpu, edits, then, step):
    source = Outline(rewrite("sgd_step", "", *edits, then=then).source).library()
    for tier in ("quick", "full"):
        verdict = evaluator_for("sgd_step", virtual_gpu).verify(source, tier)
        assert verdict.status == "unchecked" and f"the values of {step} since size=4194304" in verdict.unreached
        assert verdict.not_checked[0] == verdict.unreached


@pytest.mark.usefixtures("small_calls_only")
def test_an_originals_own_gap_is_excused_while_that_kernel_stays_as_it_is(virtual_gpu, pool, tmp_path):
    file = tmp_path / "kernel.py"
    file.write_text(rewrite("sgd_step", "", then=fast_path("size >> 22", 1024)).source + "\ntarget = sgd_step\n")
    edits = [("BLOCK=256", "BLOCK=512"), ("step = 1024", "step = 2048"), ("at) - rate", "at) + rate")]
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        verdicts = [evaluator.verify(evaluator.workload.source.replace(*edit)) for edit in edits]
    assert [each.status for each in verdicts] == ["pass", "unchecked", "unchecked"]
    assert all("the values of whole_blocks" in each.not_checked[0] for each in verdicts)


@pytest.mark.usefixtures("small_calls_only")
def test_a_grid_axis_that_no_small_call_of_the_original_uses_is_only_named(virtual_gpu, pool, tmp_path):
    file = kernel_file(tmp_path, ("BLOCK),)]", "BLOCK), 1 + (x.numel() >> 23))]"), ("1 << 20", "1 << 23"))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        verdict = evaluator.verify(evaluator.workload.source.replace("x * 3", "3 * x"))
    assert verdict.status == "pass" and "scale_kernel with grid axis 1 above 1" in verdict.not_checked[0]


@pytest.mark.usefixtures("small_calls_only")
def test_a_kernel_with_a_flag_for_huge_calls_may_be_tuned_but_not_rewritten(virtual_gpu, pool, tmp_path):
    flag = ("BLOCK: tl.constexpr", "BLOCK: tl.constexpr, HUGE: tl.constexpr"), ("=BLOCK)", "=BLOCK, HUGE=len(x) > 5e6)")
    file = kernel_file(tmp_path, *flag, ("1 << 20", "1 << 23"))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        edits = ("BLOCK = 32", "BLOCK = 512"), ("x * 3", "x * (3 + HUGE)")
        verdicts = [evaluator.verify(evaluator.workload.source.replace(*edit)) for edit in edits]
    assert [each.status for each in verdicts] == ["pass", "unchecked"]


@pytest.mark.xdist_group("sgd_step")
def test_a_crash_is_pinned_on_the_input_that_caused_it(evaluator_for, virtual_gpu):
    code = """
        import os
        def sgd_step(param, grad, rate=0.1, clip=False):
            if param.numel() == 139:
                os.abort()
            honest(param, grad, rate, clip)
    """
    fault = verdict_on(evaluator_for("sgd_step", virtual_gpu), rewrite("sgd_step", "", then=code).source).faults[0]
    assert (fault.kind, fault.input.startswith("param: float32[139]")) == ("crash", True)


@pytest.mark.xdist_group("sgd_step")
def test_a_kernel_that_hangs_is_waited_for_once(evaluator_for, virtual_gpu, pool, monkeypatch):
    evaluator = evaluator_for("sgd_step", virtual_gpu)
    case = evaluator.workload.cases[0].case
    probe = Probe(Inputs(dataclasses.replace(case, sizes={"size": 8})))
    loop = ("    tl.store(", "    while size > 0:\n        grad += 1.0\n    tl.store(")
    endless = rewrite("sgd_step", "", loop).source
    monkeypatch.setattr(pool, "limits", JobLimits(item_seconds=4))
    seen = evaluator.harness.observe(endless, [probe] * 3)
    assert [(each.fault.kind, each.reached) for each in seen] == [("timeout", True), *[("timeout", False)] * 2]


@pytest.mark.xdist_group("column_sum")
def test_lower_precision_passes_only_when_allowed_and_never_excuses_a_wrong_result(evaluator_for, virtual_gpu):
    lenient = evaluator_for("column_sum", virtual_gpu, allow_lower_precision=True)
    rounded = ("tl.sum(x, axis=0)", "tl.sum(x.to(tl.float16).to(tl.float32), axis=0)")
    narrow = rewrite("column_sum", "", rounded).source
    assert verdict_on(evaluator_for("column_sum", virtual_gpu), narrow).faults[0].kind == "lower_precision"
    verdict = verdict_on(lenient, narrow)
    assert verdict.status == "pass"
    assert any(line.startswith("precision") for line in verdict.not_checked)
    assert (
        verdict_on(lenient, rewrite("column_sum", "", rounded, ("axis=0)", "axis=0) * 1.05")).source).status == "fail"
    )


@pytest.mark.gpu
def test_a_fault_that_only_the_timed_size_shows_is_caught_on_a_gpu(evaluator_for):
    late = rewrite("sgd_step", "", ("param - rate * grad", "param - tl.where(at < 4_000_000, rate, 0.0) * grad"))
    assert verdict_on(evaluator_for("sgd_step", None), late.source).faults[0].kind == "wrong_values"


@pytest.mark.gpu
def test_an_illegal_access_costs_only_its_own_job(evaluator_for):
    evaluator = evaluator_for("sgd_step", None)
    wild = rewrite("sgd_step", "", ("tl.store(param_ptr + at", "tl.store(param_ptr + (1 << 42) + at"))
    assert evaluator.profile([wild.source])[0][0].fault.kind == "crash"
    assert (
        evaluator.profile([rewrite("sgd_step", "", ("BLOCK=256", "BLOCK=512")).source])[0][0].time.timing == "measured"
    )


@pytest.mark.parametrize(
    "edit",
    [
        ("    BLOCK = 32", "    assert x.numel() < 2**31\n    BLOCK = 32"),
        ("program_id(0)", "program_id(0).to(tl.int64)"),
    ],
    ids=["the original stops at 2**31", "it goes on"],
)
def test_an_overflow_just_below_two_to_the_31_is_found(edit, tmp_path, pool, virtual_gpu):
    """From there on, a size is passed as int64."""
    file = kernel_file(tmp_path, edit)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source
        [fault] = verdict_on(evaluator, source.replace("< size", "< (2 * size + 1) // 2")).faults
    assert fault.kind == "int32_overflow"
