"""Branches that a number argument steers."""

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.verification.option_values import other_values, telling_values
from teco.records.calls import Argument, Call, TensorMeta
from tests.small_kernel import kernel_file

LAUNCH = "    scale_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), BLOCK=BLOCK)\n"
WITH_OPTION = ("def scale(x):", "def scale(x, temperature=0.7):")


@pytest.mark.parametrize(
    ("source", "value", "expected"),
    [
        ("if p != 1.0: pass", 0.7, [1.0]),
        ("if p: pass", 0.1, [0.0]),
        ("y = 1 if flag and not p else 2", 0.1, [0.0]),
        ("if 0 < p <= 4: pass", 2.0, [0.0, -0.25, 4.0, 6.0]),
        ("if p in (-1, 0): pass", 8, [-1, 0]),
        ("if p > 65535 or p < 2: pass", 8, [2, 1]),
        ("SMALL = 1e-5\nif abs(p) < SMALL: pass", 0.5, [1e-5, 5e-6]),
        ("if math.isclose(self.p, 1): pass", 0.5, [1.0]),
        ("def kernel(x, CAP):\n    if CAP == 3: pass\nkernel[grid](x, p)", 0.5, [3.0]),
        ("def forward(ctx, x, q):\n    ctx.r = q\n    assert ctx.r != 2\nF.apply(x, p)", 0.5, [2.0]),
        ("launch(rate=p)\nrule = lambda args: args['rate'] != 0", 0.5, [0.0]),
        ("LOW = tl.constexpr(3)\nif p == LOW: pass", 0.5, [3.0]),
        ("match p:\n    case 1 | 2: pass", 8, [1, 2]),
        ("if other == 1 or p == 0.5 or p < float('inf'): pass", 0.5, []),
    ],
)
def test_values_come_from_what_the_argument_is_compared_with(source, value, expected):
    found = list(telling_values(source, "settings['p']", value))
    assert (found, {type(each) for each in found} <= {type(value)}) == (expected, True)


@pytest.mark.parametrize(("dtype", "expected"), [("float32", [1, 250]), ("int32", [250])])
def test_an_integer_that_may_bound_a_tensor_of_lengths_is_only_raised(dtype, expected):
    call = Call(
        (Argument("lengths", "tensor", TensorMeta((4,), (1,), dtype)), Argument("longest", "scalar", value=200))
    )
    assert [each.value for each in other_values("if longest in (1, 250): pass", call, ())] == expected


def faults(tmp_path, pool, original, candidate, then=""):
    file = kernel_file(tmp_path, WITH_OPTION, *original, then=then)
    source = kernel_file(tmp_path, WITH_OPTION, *candidate, spec="", name="candidate.py").read_text()
    with open_evaluator(EvaluatorSetup(file), pool=pool) as evaluator:
        return evaluator.verify(source, "quick").faults


@pytest.mark.parametrize(("then", "count"), [("", 1), ("never = dict(temperature=[1.0])", 0)])
def test_a_value_that_skips_the_launch_is_checked(then, count, tmp_path, pool):
    skipping = (LAUNCH, f"    if temperature != 1.0:\n    {LAUNCH}")
    found = faults(tmp_path, pool, [skipping, ("torch.empty_like(x)", "x.clone()")], [skipping], then)
    assert ["temperature=1.0, which the code tests for" in fault.input for fault in found] == [True] * count


def test_a_shortcut_that_only_the_candidate_takes_is_checked(tmp_path, pool):
    [fault] = faults(tmp_path, pool, [], [("    BLOCK = 32\n", "    BLOCK = 32\n    if temperature > 5: return x\n")])
    assert (fault.kind, "temperature=7.5" in fault.input) == ("ignored_option", True)


def test_a_fallback_to_torch_is_allowed_only_where_the_original_has_it(tmp_path, pool):
    fallback = ("    BLOCK = 32\n", "    BLOCK = 32\n    if temperature == 0: return torch.softmax(x, 0)\n")
    assert faults(tmp_path, pool, [fallback], [fallback, ("= 32", "= 64")]) == ()
    [fault] = faults(
        tmp_path, pool, [fallback], [fallback, ("    return out", "    torch.softmax(x, 0)\n    return out")]
    )
    assert fault.kind == "torch_fallback"


def test_a_host_sync_under_another_option_excuses_none_under_the_timed_one(tmp_path, pool):
    always = ("    return out", "    out.sum().item()\n    return out")
    at_zero = ("    return out", "    if temperature == 0: out.sum().item()\n    return out")
    assert [fault.kind for fault in faults(tmp_path, pool, [at_zero], [always])] == ["host_sync"]
