"""Other numbers can be wrong on a branch or an option that no check has run, so those need evidence too."""

import pytest

from teco.commands.check_and_profile import verdict_on
from teco.dispatch.guards import guard_finalist
from teco.dispatch.nearby_calls import with_sizes
from teco.dispatch.plan import DispatchPlan, Finalist, Leaf
from teco.dispatch.widening import widened
from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.widening.other_calls import OtherCalls
from teco.evaluation.widening.trials import differences, widening_of
from teco.records.calls import Argument, Call
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs
from teco.records.workload import Case
from tests.dispatch.builders import call as call_of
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


def plan_for(evaluator, source, *, same_code):
    workload, [timed] = evaluator.workload, evaluator.workload.cases
    widening = widening_of(evaluator, CornerLauncher(evaluator), source, [timed], same_code=same_code)
    times, verified = (evaluator.baseline[0].time,), evaluator.verify(source).verified
    finalist = Finalist("fast", source, Domain(), times, verified, widening=widening)
    plan = DispatchPlan(Leaf("fast"), (guard_finalist(workload.target, finalist, [timed.call]),))
    return widened(plan, [timed.call]), timed.call


@pytest.fixture(scope="module")
def plan_and_call(tmp_path_factory, pool, virtual_gpu):
    (file := tmp_path_factory.mktemp("rebase") / "kernel.py").write_text(KERNEL)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source.replace("1024),)]", "128),)]").replace("BLOCK=1024", "BLOCK=128")
        return plan_for(evaluator, source, same_code=True)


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


def test_nor_is_the_originals_tile_grown_that_far_where_only_the_variants_has_a_cap(tmp_path, pool, virtual_gpu):
    tile = "tl.arange(0, BLOCK)", "tl.reshape(tl.arange(0, 8)[:, None] * 0 + tl.arange(0, BLOCK), [8 * BLOCK])"
    edits = ("BLOCK = 32", "BLOCK = triton.next_power_of_2(len(x))"), ("BLOCK=BLOCK", "BLOCK=BLOCK, num_warps=1")
    with open_evaluator(
        EvaluatorSetup(kernel_file(tmp_path, tile, *edits, ("1 << 20", "32")), gpu=virtual_gpu), pool=pool
    ) as evaluator:
        source = evaluator.workload.source.replace(*edits[0][::-1])
        widening = widening_of(evaluator, CornerLauncher(evaluator), source, evaluator.workload.cases, same_code=False)
    assert max(call.tensors()["x"].numel for call in widening.launched) == 32 * 16


def test_a_variant_that_overflows_before_the_original_keeps_to_the_sizes_that_ran(tmp_path, pool, virtual_gpu):
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path), gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source.replace("< size", "< (2 * size + 1) // 2")
        assert evaluator.verify(source, "full").status == "pass"
        plan, call = plan_for(evaluator, source, same_code=False)
    served = [plan.choose(with_sizes(call, {"x.shape[0]": size})) == "fast" for size in (2**24, 2**30)]
    assert served == [True, False]


LOOKUP = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(queries, keys, values, out, count, length, BLOCK: tl.constexpr):
    head, rows = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    aligned = rows + length - count
    is_seen = (rows < count) & (aligned >= 0)
    at = (head * length + aligned[:, None]) * 4 + tl.arange(0, 4)
    paired = tl.load(keys + at, is_seen[:, None], 0.0) * tl.load(values + at, is_seen[:, None], 0.0)
    at = (head * count + rows[:, None]) * 4 + tl.arange(0, 4)
    tl.store(out + at, tl.load(queries + at, rows[:, None] < count) + paired, rows[:, None] < count)


def pair_up(queries, keys, values):
    assert keys.shape == values.shape and len(queries) == len(keys) and queries.shape[2] == keys.shape[2] == 4
    out, (heads, count, _) = torch.empty_like(queries), queries.shape
    kernel[(triton.cdiv(count, 32), heads)](queries, keys, values, out, count, keys.shape[1], BLOCK=32)
    return out


target = pair_up
cases = [dict(heads=8, length=4096)]
inputs = lambda heads, length: tuple(torch.randn(heads, length, 4) for _ in range(3))
"""


@pytest.mark.parametrize(
    ("old", "new", "is_served"),
    [
        ("rows + length - count", "rows + (length - count)", True),
        ("(aligned >= 0)", "(rows >= 0)", False),
        ("rows + length - count", "rows + min(length - count, 0)", False),
    ],
    ids=["right for all", "wrong with more queries", "wrong with more keys"],
)
def test_lengths_that_were_always_equal_may_differ_only_if_that_matches(
    old, new, is_served, tmp_path, pool, virtual_gpu
):
    (file := tmp_path / "kernel.py").write_text(LOOKUP)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        plan, call = plan_for(evaluator, source := evaluator.workload.source.replace(old, new), same_code=False)
        warnings = list(differences(evaluator.verifier, source))
    unequal = [with_sizes(call, {"queries.shape[1]": count}) for count in (2048, 8192)]
    assert [plan.choose(each) == "fast" for each in (call, *unequal)] == [True, is_served, is_served]
    assert len(warnings) == (not is_served)


@pytest.mark.parametrize("more", [{}, {"out": (7, 4), "sums": (7,)}], ids=["every part", "likely parts"])
def test_a_square_bias_is_set_apart_with_the_keys(more):
    shapes = {"q": (7, 4), "k": (7, 4), "v": (7, 4), "bias": (7, 7)} | more
    start = call_of(**{name: tensor(*shape) for name, shape in shapes.items()})
    tried = [each.inputs.case.changes for each in OtherCalls(Inputs(Case("small", "cases", 0)), start).other_paths()]
    assert {"k": (14, 4), "v": (14, 4), "bias": (7, 14)} in [{c.path: c.tensor.shape for c in each} for each in tried]


@pytest.mark.parametrize(("stored", "is_served"), [("3 * x", True), ("(x * 3).to(tl.{})", False)])
def test_another_output_dtype_is_served_if_it_matches(stored, is_served, tmp_path, pool, virtual_gpu):
    edits = (
        ("def scale(x)", "def scale(x, out_dtype=torch.float16)"),
        ("empty_like(x)", "empty_like(x, dtype=out_dtype)"),
    )
    file = kernel_file(tmp_path, *edits, ("torch.randn(size)", "torch.randn(size).half()"), ("x * 3", "x * 3.0"))
    file.write_text(file.read_text().replace("mask=at < size)\n    tl", "mask=at < size).to(tl.float32)\n    tl"))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source.replace("x * 3.0", stored.format("float16"))
        plan, call = plan_for(evaluator, source, same_code=False)
    wider, untried = (
        Call((call.arguments[0], Argument("out_dtype", "object", value=f"torch.{each}")))
        for each in ("float32", "int8")
    )
    assert [plan.choose(each) == "fast" for each in (call, wider, untried)] == [True, is_served, False]


def test_one_scale_stays_one_though_the_original_refuses_most_other_counts(tmp_path, pool, virtual_gpu):
    file = kernel_file(
        tmp_path,
        ("out_ptr, size,", "out_ptr, gain, step, size,"),
        ("x * 3", "x * tl.load(gain + tl.program_id(0) * step)"),
        ("def scale(x):", "def scale(x, gain):\n    assert len(gain) in (1, triton.cdiv(len(x), 32))"),
        ("(x, out,", "(x, out, gain, int(len(gain) > 1),"),
        ("torch.randn(size),", "torch.randn(size), torch.randn(1)"),
    )
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source.replace("BLOCK = 32", "BLOCK = 1024")
        plan, call = plan_for(evaluator, source, same_code=True)
    per_block = with_sizes(call, {"gain.shape[0]": call.sizes()["x.shape[0]"] // 32})
    assert [plan.choose(each) == "fast" for each in (call, per_block)] == [True, False]


KERNEL_FOR_LONG_ROWS = """@triton.jit
def long_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < size)
    tl.store(out_ptr + at, x + x + x, mask=at < size)


"""
CAPPED_BLOCK = (
    ("def scale(x):", KERNEL_FOR_LONG_ROWS + "def scale(x):"),
    ("BLOCK = 32", "BLOCK = min(triton.next_power_of_2(len(x)), 65536)"),
    ("    scale_kernel[", "    kernel = scale_kernel if len(x) <= BLOCK else long_kernel\n    kernel["),
    ("BLOCK=BLOCK)", "BLOCK=BLOCK, num_warps=32)"),
)


def test_a_size_has_no_limit_once_its_block_has_reached_a_cap(tmp_path, pool, virtual_gpu):
    file = kernel_file(tmp_path, *CAPPED_BLOCK, ("1 << 20", "50_000"))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        plan, call = plan_for(evaluator, evaluator.workload.source.replace("x * 3", "3 * x"), same_code=False)
    assert plan.choose(with_sizes(call, {"x.shape[0]": 10_000_000})) == "fast"


@pytest.mark.parametrize(("row", "is_served"), [("size * tl.program_id(1)", True), ("0", False)])
def test_a_batch_that_was_always_one_may_grow_only_if_each_of_its_rows_is_read(
    row, is_served, tmp_path, pool, virtual_gpu
):
    file = kernel_file(
        tmp_path,
        ("x_ptr + at", "x_ptr + tl.program_id(1) * size + at"),
        ("out_ptr + at", "out_ptr + tl.program_id(1) * size + at"),
        ("x.numel(), BLOCK),)](x, out, x.numel()", "x.shape[1], BLOCK), len(x))](x, out, x.shape[1]"),
        ("randn(size)", "randn(1, size)"),
    )
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source.replace("x_ptr + tl.program_id(1) * size", f"x_ptr + {row}")
        plan, call = plan_for(evaluator, source, same_code=False)
    assert [plan.choose(each) == "fast" for each in (call, with_sizes(call, {"x.shape[0]": 2}))] == [True, is_served]


WINDOW = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, out, size, start, width, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    at, lanes = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, 16)
    value = tl.load(x + at * 16 + lanes, (at < size) & (lanes < width), 0.0)
    tl.store(out + at * 16 + lanes, tl.where(at >= start, value, -value), at < size)


def window(x, start=512, width=16):
    assert x.shape[1] == 16 and x.is_contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 32),)](x, out, len(x), start, width, BLOCK=32)
    return out


target = window
cases = [dict(size=1 << 16)]
inputs = lambda size: (torch.randn(size, 16), 512, 16)
"""


@pytest.fixture(scope="module")
def window(tmp_path_factory, pool, virtual_gpu):
    (file := tmp_path_factory.mktemp("window") / "kernel.py").write_text(WINDOW)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        yield evaluator


@pytest.mark.xdist_group("window")
@pytest.mark.parametrize(
    ("old", "new", "rough"),
    [
        ("at >= start", "tl.where(start < 200, at, first) >= start", Argument("start", "scalar", value=513)),
        ("lanes < width", "lanes < (width + 1) // 2 * 2", Argument("width", "scalar", value=7)),
    ],
    ids=["beyond a small call", "equal to a size"],
)
def test_an_integer_that_must_be_round_is_guarded_and_warned_of(old, new, rough, window):
    source = window.workload.source.replace(old, new)
    plan, call = plan_for(window, source, same_code=False)
    changed = Call(tuple(rough if each.path == rough.path else each for each in call.arguments))
    assert [plan.choose(each) == "fast" for each in (call, changed)] == [True, False]
    verdict = verdict_on(window, source)
    assert verdict.status == "pass"
    assert "differs from the original" in verdict.warnings[0]
