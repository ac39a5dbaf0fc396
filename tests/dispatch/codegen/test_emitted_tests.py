from dataclasses import replace

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.codegen.emitted_tests import render_test
from teco.dispatch.plan import DispatchPlan
from teco.records.workload import Case
from tests.dispatch.builders import (
    A100,
    BASE_TWO,
    SOFTMAX,
    call,
    finalist,
    matrix,
    plan_for,
    softmax_regimes,
    tensor,
    workload,
)
from tests.dispatch.norm_calls import norm_plan

RUN_PYTEST = """
import pytest

result = {{"passed": [], "failed": [], "skipped": []}}

class Collector:
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            result[report.outcome].append(report.longrepr[2] if report.skipped else report.nodeid)

options = ["--tb=line", "--import-mode=importlib", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
assert pytest.main([{path!r}, *options], plugins=[Collector()]) in (0, 1)
"""

SCALE = """\
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

f = Scale.apply
"""


def outcomes(child, folder, work, plan, tamper=lambda module: module):
    (folder / "my kernel.py").write_text(tamper(emit_module(work, plan, **A100)), encoding="utf-8")
    test = folder / f"test_{folder.name}.py"
    test.write_text(render_test(work, plan, "my kernel"), encoding="utf-8")
    return child.run("", RUN_PYTEST.format(path=str(test)))


def single(source, variant, calls, **target):
    work = workload(calls, source, **target)
    return work, plan_for(work, finalist("fast", [0.5] * len(calls), variant, calls))


def test_a_sound_module_passes_in_every_regime_and_at_every_guard(child, tmp_path):
    found = outcomes(child, tmp_path, *softmax_regimes())
    assert found["failed"] == found["skipped"] == []
    for topic in ("original[case 0]", "original[case 1]", "at most 256", "above 256", "float64", "strided"):
        assert any(topic in name for name in found["passed"]), topic
    assert "from_spec(kernel.cases[1]" in render_test(*softmax_regimes(), "kernel")


def test_a_variant_that_is_one_percent_off_fails(child, tmp_path):
    wrong = BASE_TWO.replace("weights / tl.sum", "1.01 * weights / tl.sum")
    failed = outcomes(child, tmp_path, *softmax_regimes(wide=wrong))["failed"]
    assert any("original[case 1]" in name for name in failed)
    assert not any("case 0" in name for name in failed)


def test_a_lost_guard_and_a_moved_boundary_fail(child, tmp_path):
    def tamper(module):
        return module.replace("x.is_contiguous()", "True").replace("x.shape[1] <= 256", "x.shape[1] <= 300")

    failed = outcomes(child, tmp_path, *softmax_regimes(), tamper)["failed"]
    assert any("strided" in name for name in failed)
    assert any("above 256" in name for name in failed)


def test_a_backward_that_ignores_its_cotangent_fails(child, tmp_path):
    wrong = SCALE.replace("grad * 2", "torch.full_like(grad, 2)")
    assert outcomes(child, tmp_path, *single(SCALE, wrong, [matrix(3, 17, requires_grad=True)]))["failed"]


def test_a_variant_that_overwrites_its_input_fails(child, tmp_path):
    source = "def f(x):\n    return x.mul(2)\n"
    assert outcomes(child, tmp_path, *single(source, source.replace("mul", "mul_"), [matrix(3, 17)]))["failed"]


def test_every_kind_of_argument_is_rebuilt(child, tmp_path):
    found = outcomes(child, tmp_path, *norm_plan(), lambda module: module.replace("+ 1", "+ 0"))
    assert found["failed"] == []
    assert sum("verified" in name for name in found["passed"]) >= 4


def test_index_tensors_are_skipped_with_the_reason(child, tmp_path):
    source = "def f(x, index):\n    return x[index]\n"
    calls = [call(x=tensor(3, 17), index=tensor(5, dtype="int64"))]
    found = outcomes(child, tmp_path, *single(source, source.replace("]", ", :]"), calls, signature="x, index"))
    assert found["passed"]
    assert not found["failed"]
    assert {"index holds int64 values" in reason for reason in found["skipped"]} == {True}


def test_with_no_winner_it_checks_that_the_module_loads(child, tmp_path):
    assert len(outcomes(child, tmp_path, workload([], SOFTMAX, "softmax"), DispatchPlan())["passed"]) == 1


def test_the_specs_checks_are_built_at_their_own_sizes(child, tmp_path):
    source = "import torch\ndef f(x): return x * 2\ncases = [dict(shape=(3, 17))]\n"
    source += "def inputs(shape): return dict(x=torch.randn(shape))\n"
    wrong_at_five = source.replace("x * 2", "x * (2 + (x.shape[1] == 5))")
    work, plan = single(source, wrong_at_five, [matrix(1, 1), matrix(3, 17)], origin="spec")
    work = replace(work, cases=work.cases[:1], checks=(Case("narrow", "cases", 0, {"shape[1]": 5}),))
    (failure,) = outcomes(child, tmp_path, work, plan)["failed"]
    assert "check narrow" in failure
