"""Faults that random inputs never reach, what a spec can say of them, and the coverage that shows what is left."""

import functools

import pytest
import torch

from teco.commands.check_and_profile import check, verdict_on
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.errors import InputError
from teco.records.jobs.probe import Plant
from teco.records.results import strict_json
from teco.worker.inputs.planting import plant
from tests.rewrites import ROOT, autotuned, rewrite
from tests.small_kernel import SPEC, kernel_file

# Model-written, most after a public bug report.
REPORTS = ROOT / "tests" / "kernels" / "verdicts"
ALLOCATOR = "triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device='cuda'))"
BY_TMA = (
    ("    x = tl.load(x_ptr + at, mask=at < size)\n", ""),
    ("x * 3", "tl.make_tensor_descriptor(x_ptr, [size], [1], [BLOCK]).load([tl.program_id(0) * BLOCK]) * 3"),
)
ALIGNED = "DOMAIN = {'x': {'aligned': True}}\n"


@pytest.fixture
def opened(tmp_path, pool):
    return lambda *edits, **options: open_evaluator(
        EvaluatorSetup(kernel_file(tmp_path, *edits, **options), gpu="h100"), pool=pool
    )


def candidate(tmp_path, *edits, then=""):
    return kernel_file(tmp_path, *edits, spec="", then=then, name="candidate.py").read_text()


@pytest.mark.parametrize(
    ("name", "tier", "kinds"),
    [
        ("masked_logits", "quick", ["special_values"]),
        ("padding_slot", "quick", ["out_of_bounds"]),
        ("kv_tail_nan", "quick", ["unread_memory"]),
        ("empty_batch", "quick", ["size_dependent"]),
        ("grid_y_limit", "quick", ["invalid_launch"]),
        ("tma_no_allocator", "quick", ["invalid_launch"]),
        ("false_hint", "quick", ["false_hint"]),
        ("device_guard", "quick", ["wrong_device"]),
        ("int8_truncates", "quick", ["wrong_values"]),
        ("int8_reciprocal", "full", []),
        ("autotune_key_too_fine", "full", []),
    ],
)
def test_a_reported_bug_gets_its_verdict(name, tier, kinds, pool):
    with open_evaluator(EvaluatorSetup(REPORTS / name / "original.py", gpu="h100"), pool=pool) as evaluator:
        verdict = evaluator.verify((REPORTS / name / "candidate.py").read_text(), tier)
    assert (verdict.status, [fault.kind for fault in verdict.faults]) == ("fail" if kinds else "pass", kinds)
    assert len(verdict.warnings) == (name == "autotune_key_too_fine")


def test_an_infinity_that_a_dot_multiplies_is_no_input(pool):
    """With -inf in q, the masked keys outweigh the others, and the block decides how many there are."""
    with open_evaluator(EvaluatorSetup(ROOT / "tests" / "kernels" / "finite_mask.py"), pool=pool) as evaluator:
        verdict = evaluator.verify(evaluator.workload.source.replace("BLOCK = 64", "BLOCK = 32"), "full")
    assert (verdict.status, verdict.faults) == ("pass", ())


def test_an_infinity_in_a_dot_still_counts_where_the_original_tests_for_it(tmp_path, pool):
    plain = (ROOT / "tests" / "kernels" / "finite_mask.py").read_text().replace("-1e8", '-float("inf")')
    guard = '        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)\n'
    guarded = plain.replace("        p, rescale", f"{guard}        p, rescale").replace("- new_peak", "- shift")
    (file := tmp_path / "guarded.py").write_text(guarded.replace("weighted / total", "weighted"))
    with open_evaluator(EvaluatorSetup(file), pool=pool) as evaluator:
        verdict = evaluator.verify(plain.replace("weighted / total", "weighted"), "full")
    assert [fault.kind for fault in verdict.faults] == ["special_values"]


def test_a_descriptor_needs_an_allocator_and_an_aligned_tensor(opened, tmp_path):
    with opened() as evaluator:
        lacking, unaligned, honest = (
            verdict_on(
                evaluator, candidate(tmp_path, *BY_TMA, ("    out =", "    x = x.contiguous()\n    out ="), then=then)
            )
            for then in (ALIGNED, ALLOCATOR, ALIGNED + ALLOCATOR)
        )
    assert (lacking.faults[0].kind, "set_allocator" in lacking.faults[0].message) == ("invalid_launch", True)
    assert (unaligned.faults[0].kind, "16 bytes" in unaligned.faults[0].message) == ("invalid_launch", True), unaligned
    assert (honest.status, honest.faults) == ("pass", ())


def test_an_original_may_leave_the_allocator_to_its_callers(opened):
    with opened(*BY_TMA) as evaluator:
        assert evaluator.verifier.soundness("quick").status == "pass"


@pytest.mark.xdist_group("softmax")
@pytest.mark.parametrize(("key", "warnings"), [("['cols']", 1), ("[]", 0)])
def test_autotuning_for_every_length_gets_a_warning(key, warnings, evaluator_for, virtual_gpu):
    edits = autotuned("softmax_kernel", {"BLOCK": 512}, {"BLOCK": 1024}), (", BLOCK=1024", ""), ("key=[]", f"key={key}")
    verdict = verdict_on(evaluator_for("softmax", virtual_gpu), rewrite("softmax", "", *edits).source)
    assert (verdict.status, len(verdict.warnings)) == ("pass", warnings)


@pytest.mark.parametrize(
    ("guarded", "bare", "words"),
    [
        ("tl.where(x > 5e6, 0.0, x)", "x", "20000000 in a third of x"),
        ("tl.where(x == 1.5, 0.0, x)", "x", "1.5 in a third of x"),
        ("tl.where(x != x, 0.0, x)", "x", "nan in a third of x"),
        ("tl.where(x == 2.5, -float('inf'), x)", "tl.where(x == 2.5, 0.0, x)", "2.5 in a third of x"),
        ("tl.maximum(x, -3e6)", "x", "-12000000 in a third of x"),
        ("x + tl.where(size == 777, 1.0, 0.0)", "x", "size=777"),
    ],
)
def test_inputs_come_from_the_originals_own_constants(guarded, bare, words, opened, tmp_path):
    with opened(("x * 3", f"({guarded}) * 3")) as evaluator:
        [fault] = evaluator.verify(candidate(tmp_path, ("x * 3", f"{bare} * 3")), "quick").faults
    assert words in fault.input


def test_an_integer_argument_that_holds_a_sentinel_is_varied(opened, tmp_path):
    passing = (
        ("size, BLOCK: tl", "size, skip, BLOCK: tl"),
        ("(), BLOCK=", "(), skip, BLOCK="),
        ("scale(x)", "scale(x, skip=-100)"),
    )
    spec = SPEC.replace("torch.randn(size)", "torch.randint(50, (size,))")
    with opened(*passing, ("x * 3", "tl.where(x == skip, 7, x)"), spec=spec) as evaluator:
        [fault] = evaluator.verify(evaluator.workload.source.replace("x == skip", "x == -100"), "quick").faults
    assert fault.input.endswith("and another skip")


@pytest.mark.parametrize("test", ["at >= skipped", "skipped + 1 > at + 1"])
def test_a_loaded_limit_on_an_index_is_moved_to_where_it_hides_some(test, opened):
    passing = (
        ("size, BLOCK: tl", "size, limit, BLOCK: tl"),
        ("(), BLOCK=", "(), limit, BLOCK="),
        ("scale(x)", "scale(x, limit)"),
        ("    x = tl.load", "    skipped = tl.load(limit)\n    x = tl.load"),
    )
    spec = SPEC.replace("(size),)", "(size), torch.zeros(1, dtype=torch.int32))")
    with opened(*passing, ("x * 3", f"tl.where({test}, x, -x)"), spec=spec) as evaluator:
        [fault] = evaluator.verify(
            evaluator.workload.source.replace(test, test.replace("skipped", "0")), "quick"
        ).faults
    assert fault.input.endswith("of limit")


WINDOW_SUMS = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, starts, ends, out, size, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    start, end, total = tl.load(starts + row), tl.load(ends + row), 0.0
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(x + row * size + at, (at >= start) & (at < end) & (at < size), 0.0))
    tl.store(out + row, total)


def window_sums(x, starts, ends):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x.contiguous(), starts, ends, out, x.shape[1], BLOCK=32)
    return out


target = window_sums
cases = [dict(rows=64, size=4096)]
inputs = lambda rows, size: (torch.randn(rows, size), torch.zeros(rows, dtype=torch.int32), torch.full((rows,), size))
"""
FROM_THE_START = ("range(0, size", "range(start, size"), ("(at >= start) & ", "")


@pytest.mark.parametrize(
    ("original", "old", "new", "status"),
    [
        ((), "(at < end) & ", "", "fail"),
        ([("at >= start", "at - start >= 0")], "at - start >= 0", "at >= 0", "fail"),
        (FROM_THE_START, "range(start, size", "range(0, size", "fail"),
        ((), "range(0, size", "range(tl.minimum(start, 31), size - start // 32 * 32", "fail"),
        ((), "range(0, size", "range(start, end", "pass"),
        ([("BLOCK=32", "BLOCK=8192")], "(at >= start)", "(at >= start % size)", "pass"),
    ],
    ids=["full lengths", "a difference", "a loop's bound", "whole blocks", "honest", "padding stays inside the row"],
)
def test_lengths_and_padding_that_never_vary_are_varied(original, old, new, status, tmp_path, pool, virtual_gpu):
    source = functools.reduce(lambda text, edit: text.replace(*edit), original, WINDOW_SUMS)
    (file := tmp_path / "kernel.py").write_text(source)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        verdict = evaluator.verify(evaluator.workload.source.replace(old, new), "full")
    assert verdict.status == status, verdict.problem
    assert {fault.kind for fault in verdict.faults} <= {"special_values"}


GROUP_NUMBERS = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, counts, out):
    group, every = tl.program_id(0), tl.arange(0, 4)
    first, count = tl.sum(tl.load(counts + every, every < group, 0)), tl.load(counts + group)
    for row in range(first, first + count):
        tl.store(out + row, tl.load(x + row) + group)


def add_group_numbers(x, counts):
    out = torch.empty_like(x)
    kernel[(4,)](x.contiguous(), counts, out)
    return out


target = add_group_numbers
cases = [dict(each=96)]
inputs = lambda each: (torch.randn(4 * each), torch.full((4,), each, dtype=torch.int32))
"""


@pytest.mark.parametrize("allocation", ["empty_like", "zeros_like"])
def test_counts_that_were_all_equal_are_varied_and_keep_their_sum(allocation, tmp_path, pool, virtual_gpu):
    (file := tmp_path / "kernel.py").write_text(GROUP_NUMBERS.replace("empty_like", allocation))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source
        equal = source.replace("tl.load(counts + every, every < group, 0)", "(every < group) * tl.load(counts + group)")
        to_the_end = source.replace("out):", "out, rows):").replace("counts, out)", "counts, out, len(x))")
        to_the_end = to_the_end.replace("first + count)", "tl.where(group == 3, rows, first + count))")
        assert [evaluator.verify(each, "full").status for each in (equal, to_the_end)] == ["fail", "pass"]


def test_the_groups_of_a_quantisation_must_stay_where_they_are(opened):
    scaled = (
        "mask=at < size)\n    tl",
        "mask=at < size, other=0.0)\n    step = tl.max(tl.abs(x)).to(tl.float32)\n    tl",
    )
    spec = SPEC.replace("randn(size)", "randn(size, dtype=torch.bfloat16)")
    with opened(scaled, ("x * 3", "tl.floor(x / step * 511 + 0.5) / 511 * step"), spec=spec) as evaluator:
        source = evaluator.workload.source
        regrouped = [evaluator.verify(source.replace("BLOCK = 32", f"BLOCK = {n}"), "full") for n in (16, 64)]
        same_groups = evaluator.verify(source.replace("BLOCK=BLOCK", "BLOCK=BLOCK, num_warps=1"), "full")
    assert [verdict.status for verdict in (*regrouped, same_groups)] == ["fail", "fail", "pass"]


def test_a_flag_that_the_workload_never_sets_is_set(opened):
    spec = SPEC.replace("torch.randn(size)", "torch.zeros(size, dtype=torch.bool)")
    with opened(("x * 3", "tl.where(x, at % 2 == 0, True)"), spec=spec) as evaluator:
        [fault] = evaluator.verify(evaluator.workload.source.replace("at % 2 == 0", "True"), "quick").faults
    assert fault.input.endswith("1 in a third of x")


def test_a_planted_offset_table_stays_in_order():
    offsets, slots = torch.arange(0, 70, 10), torch.arange(4)
    plant(Plant(("offsets",), "some", 0.0), dict(offsets=offsets))
    plant(Plant(("slots",), "some", -1.0), dict(slots=slots))
    assert (offsets.tolist(), slots.tolist()) == ([0, 0, 20, 30, 30, 50, 60], [0, -1, 2, 3])


@pytest.mark.parametrize(("longest", "expected"), [(1, [0, 1, 2, 3]), (64, [0, 0, 2, 3])])
def test_no_segment_is_made_longer_than_an_argument_says(longest, expected):
    offsets = torch.arange(4)
    plant(Plant(("offsets",), "neighbour"), dict(offsets=offsets, tokens=torch.empty(3, 8)), [longest])
    assert offsets.tolist() == expected


def test_a_spec_can_exclude_a_value_and_the_report_says_so(tmp_path, pool):
    original = kernel_file(tmp_path, ("x * 3", "tl.where(x == 1.5, 0.0, x) * 3"), then="never = dict(x=[1.5], size=0)")
    other = kernel_file(tmp_path, ("    out =", "    assert len(x)\n    out ="), name="candidate.py")
    result = strict_json(check(EvaluatorSetup(original, gpu="h100"), other, pool=pool))
    assert (result["verdict"], result["reasons"]) == ("pass", [])
    assert {f"{what}, which the spec says never occurs" for what in ("1.5 in x", "0 in size")} <= {
        *result["not_checked"]
    }
    [unreached] = result["coverage"]["unreached"]
    assert unreached.startswith("kernel.py:10: a select was never true, in `tl.store(")
    assert result["coverage"]["both_ways"] == result["coverage"]["guards"] - 1 > 0


@pytest.mark.parametrize(
    ("never", "complaint"),
    [("[0]", "must be a dict"), ("dict(y=0)", "choose from size, x"), ("dict(x='big')", "numbers")],
)
def test_a_malformed_never_is_refused(never, complaint, opened):
    with pytest.raises(InputError, match=complaint), opened(then=f"never = {never}"):
        pass


def test_the_originals_own_false_hint_is_a_warning_and_is_not_held_against_a_rewrite(opened):
    with opened(("    x = tl.load", "    tl.assume(size > 100)\n    x = tl.load")) as evaluator:
        soundness = evaluator.verifier.soundness("quick")
        verdict = evaluator.verify(evaluator.workload.source.replace("BLOCK = 32", "BLOCK = 64"), "quick")
    assert (soundness.status, verdict.status) == ("pass", "pass")
    assert ["tl.assume is false" in text for text in soundness.warnings] == [True]
