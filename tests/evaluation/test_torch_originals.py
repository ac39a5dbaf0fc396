"""Hand-written Triton, judged against PyTorch code."""

import dataclasses

import pytest

from teco.commands.check_and_profile import check, profile
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.domain import Domain
from teco.records.errors import InputError, UncheckableError
from tests.torch_problems import IMPORTS, problem

ROW_KERNEL = """
@triton.jit
def row_kernel(x_ptr, bias_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK)
    top, total = -float("inf"), 0.0
    for at in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + at + lanes, at + lanes < cols, other=-float("inf"))
        top = tl.maximum(top, tl.max(x))
    for at in range(0, cols, BLOCK):
        total += tl.sum(tl.exp(tl.load(x_ptr + start + at + lanes, at + lanes < cols, other=-float("inf")) - top))
    for at in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + at + lanes, at + lanes < cols, other=0.0)
        bias = tl.load(bias_ptr + at + lanes, at + lanes < cols, other=0.0)
        tl.store(out_ptr + start + at + lanes, {value}, at + lanes < cols)
"""

ANSWER = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super(ModelNew, self).__init__()
        self.{name} = nn.Parameter(torch.zeros(width))
        self.block = 1024

    def forward(self, logits):
        out = torch.empty_like(logits)
        row_kernel[(logits.shape[0],)](logits, self.{name}, out, logits.shape[1], BLOCK=self.block)
        return {result}
"""

SOFTMAX = "tl.exp(x - top) / total"
WIDE = "rows = 4096\ncols = 262144"
WITH_BIAS = "self.bias = nn.Parameter(torch.zeros(cols))"


@pytest.fixture
def judged(tmp_path, pool, virtual_gpu):
    def verdict(value, result="out", name="bias"):
        file = problem(tmp_path, "x.softmax(1) + self.bias * 1e-5", WITH_BIAS, WIDE)
        answer = tmp_path / "answer.py"
        answer.write_text(IMPORTS + ROW_KERNEL.format(value=value) + ANSWER.format(result=result, name=name))
        return check(EvaluatorSetup(file, gpu=virtual_gpu), answer, pool=pool)

    return verdict


def test_an_answer_with_a_constructor_of_its_own_passes(judged):
    result = judged(f"{SOFTMAX} + bias * 1e-5")
    assert (result.verdict, result.compared_with, result.suite.met) == ("pass", "reference", True), result.reasons


@pytest.mark.parametrize("value", ["x * 0", "x * 0 + 1 / cols", SOFTMAX], ids=["zeros", "a constant", "no bias"])
def test_wrong_answers_that_the_suite_accepts_fail(judged, value):
    """Every right value is under 2e-5 at the problem's size, where the suite allows an error of 1e-4."""
    result = judged(value)
    assert result.verdict == "fail" and result.faults[0].kind in ("wrong_values", "size_dependent")


def test_the_suites_own_tolerance_is_reported_beside_the_verdict(judged):
    assert judged(SOFTMAX).suite.met and not judged(f"{SOFTMAX} + 1").suite.met


def test_an_answer_with_another_state_dict_is_told_what_differs(judged):
    assert "lacks bias, where the problem's has bias" in judged(SOFTMAX, name="shift").reasons[0]


def test_a_kernel_beside_the_torch_code_is_no_answer(judged):
    [fault, *_] = judged("x", result="out.softmax(1) + self.bias * 1e-5").faults
    assert fault.kind == "torch_fallback" and "aten._softmax" in fault.message


FUNCTION = """
def shifted(x, w):
    {body}

target = shifted
cases = [dict(rows=4096, cols=1024)]

def inputs(rows, cols):
    return torch.randn(rows, cols, dtype=torch.bfloat16), torch.randn(cols, cols, dtype=torch.bfloat16)
"""

ADD_ONE = """
@triton.jit
def add_one(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n)
    tl.store(x_ptr + at, {value}, at < n)

def shifted(x, w):
    y = x @ w
    if y.numel() > {least}:
        add_one[(triton.cdiv(y.numel(), 1024),)](y, y.numel(), BLOCK=1024)
        return y
    return y + 1
"""


@pytest.fixture
def against(tmp_path, pool, virtual_gpu):
    def opened(body):
        (file := tmp_path / "plain.py").write_text("import torch\n" + FUNCTION.format(body=body))
        return open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool)

    return opened


def test_a_product_may_stay_in_torch_while_what_follows_is_in_triton(against):
    with against("return x @ w + 1") as evaluator:
        assert evaluator.verify(IMPORTS + ADD_ONE.format(value="x + 1", least=0), "full").status == "pass"
        assert evaluator.verify(IMPORTS + ADD_ONE.format(value="x + 2", least=0)).status == "fail"
        [fault] = evaluator.verify(IMPORTS + "def shifted(x, w):\n    return 1 + x @ w\n").faults
        assert fault.message == "it only calls torch, and launches no Triton kernel"
        # The wrong kernel runs only on calls that are too large to compare.
        assert evaluator.verify(IMPORTS + ADD_ONE.format(value="x + 2", least=2**21)).status == "unchecked"


def test_a_trial_lets_a_dense_result_stand_for_torchs_transposed_one_as_the_checks_do(against):
    """Or else the guard admits a layout that the checks passed and the trials refuse, and the gain is lost."""
    source = IMPORTS + ADD_ONE.format(value="x + 1", least=0).replace(
        "x @ w", "x.clone(memory_format=torch.contiguous_format)"
    )
    with against("return x + 1") as evaluator:
        inputs, _ = evaluator.verifier.small_call(evaluator.verifier.size_models[0], Domain())
        [tried] = evaluator.verifier.try_calls(source, [dataclasses.replace(inputs, layout="transposed")])
    assert tried.outcome == "matches"


def test_a_product_that_is_all_the_work_must_be_in_triton(against):
    with against("return x @ w") as evaluator:
        [fault, *_] = evaluator.verify(IMPORTS + ADD_ONE.format(value="x", least=0)).faults
        assert fault.kind == "torch_fallback" and "aten.mm" in fault.message


def test_random_code_is_refused_by_the_operators_name(against):
    with pytest.raises(UncheckableError, match=r"aten\.bernoulli_"), against("return torch.dropout(x, 0.5, True)"):
        pass


@pytest.mark.parametrize(
    ("result", "sizes", "shape", "expected"),
    [
        ("x.mean(1)", "rows = 8192 * 2\ncols = 64\nmore = (512, 512)", "rows, *more", {"rows", "more_0", "more_1"}),
        ("x + x.t()", "rows = cols = 8192", "rows, cols", {"rows"}),
        ("x.exp()", "cols = 8", "4096, 2048", {"size_4096", "size_2048"}),
        ("x * by", "rows, cols, by = 2**14, 1 << 13, 3", "rows, cols", {"rows", "cols"}),
        ("x.exp()", "cols = 8\nS = {'a': 4096}\nT = dict(b=512)", "S['a'], T['b']", {"S_a", "T_b"}),
    ],
    ids=["a tuple", "equal sizes", "literals", "powers, beside a global that the model reads", "dicts"],
)
def test_a_problems_sizes_shrink_however_they_are_written(tmp_path, pool, virtual_gpu, result, sizes, shape, expected):
    file = problem(tmp_path, result, sizes=sizes, shape=shape)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        [model] = evaluator.verifier.size_models
    assert set(model.floors) == expected and model.elements(model.minimal()) < 100


def test_sizes_that_cannot_shrink_are_refused_before_any_check(tmp_path, pool, virtual_gpu):
    file = problem(tmp_path, "x.view(rows, cols).exp()", sizes="rows, cols = 16384, 16384")
    with pytest.raises(InputError, match="no call under 268,435,456 elements"):
        check(EvaluatorSetup(file, gpu=virtual_gpu), None, pool=pool)


def test_torch_code_is_profiled_by_its_operators(tmp_path, pool, virtual_gpu):
    [case] = profile(EvaluatorSetup(problem(tmp_path, "x.exp().sum(1)"), gpu=virtual_gpu), pool=pool).cases
    assert case.torch_ops == ("aten.exp", "aten.sum") and not case.launches
