"""Other numbers can be wrong on a branch or an option that no check has run, so those need evidence too."""

import pytest

from teco.dispatch.guards import guard_finalist
from teco.dispatch.plan import DispatchPlan, Finalist, Leaf
from teco.dispatch.widening import widened
from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.widening.trials import widening_of
from teco.records.calls import Argument, Call
from teco.records.domain import Domain
from tests.dispatch.builders import tensor
from tests.small_kernel import kernel_file

KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, scales, out, size, group, shift, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    first = tl.load(x + start + lanes // group * group, mask=start + lanes < size)
    value = tl.load(x + start + lanes, mask=start + lanes < size) - first + shift
    if scales is not None:
        value *= tl.load(scales + tl.program_id(0))
    tl.store(out + start + lanes, value, mask=start + lanes < size)


def rebase(x, scales=None, group=8, shift=3, unused=None):
    assert 1024 % group == 0
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 1024),)](x, scales, out, len(x), group, shift, BLOCK=1024)
    return out


target = rebase
cases = [dict(size=1 << 16)]
inputs = lambda size: torch.randn(size)
"""


@pytest.fixture(scope="module")
def plan_and_call(tmp_path_factory, pool, virtual_gpu):
    (file := tmp_path_factory.mktemp("rebase") / "kernel.py").write_text(KERNEL)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        workload, [timed] = evaluator.workload, evaluator.workload.cases
        source = workload.source.replace("1024),)]", "128),)]").replace("BLOCK=1024", "BLOCK=128")
        widening = widening_of(evaluator, CornerLauncher(evaluator), source, [timed], same_code=True)
        times, verified = (evaluator.baseline[0].time,), evaluator.verify(source).verified
        finalist = Finalist("fast", source, Domain(), times, verified, widening=widening)
        plan = DispatchPlan(Leaf("fast"), (guard_finalist(workload.target, finalist, [timed.call]),))
        return widened(plan, [timed.call]), timed.call


@pytest.mark.parametrize(
    ("change", "is_served"),
    [
        (Argument("x", "tensor", tensor(1 << 25, dtype="bfloat16", strides=(2,))), True),
        (Argument("shift", "scalar", value=-500), True),
        (Argument("shift", "scalar", value=0.5), True),
        (Argument("group", "scalar", value=16), True),
        (Argument("group", "scalar", value=256), False),
        (Argument("unused", "tensor", tensor(64)), True),
        (Argument("scales", "tensor", tensor(64)), False),
    ],
    ids=str,
)
def test_a_call_is_served_only_with_evidence(plan_and_call, change, is_served):
    plan, call = plan_and_call
    changed = Call(tuple(change if each.path == change.path else each for each in call.arguments))
    assert (plan.choose(changed) == "fast") == is_served, plan.why_not(changed)


@pytest.mark.parametrize("timed", ["4096", "10_000"])
def test_a_row_is_not_grown_to_where_it_would_take_minutes_to_compile(timed, tmp_path, pool, virtual_gpu):
    edits = ("BLOCK = 32", "BLOCK = triton.next_power_of_2(len(x))"), ("BLOCK=BLOCK", "BLOCK=BLOCK, num_warps=1")
    file = kernel_file(tmp_path, *edits, ("1 << 20", timed))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source, cases = evaluator.workload.source.replace("x * 3", "3 * x"), evaluator.workload.cases
        widening = widening_of(evaluator, CornerLauncher(evaluator), source, cases, same_code=True)
    assert max(call.tensors()["x"].numel for call in widening.launched) == 512 * 32
