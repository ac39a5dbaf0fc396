"""Where each rewrite applies, and where it must not. test_values.py runs the results."""

from pathlib import Path

import pytest

from teco.tools.knobs import find_knobs
from teco.tools.rewrites import rewrites
from tests.tools.fake_judge import FakeJudge, launches_of, settings
from tests.tools.sources import AUTOTUNED_MATMUL, MATMUL, SCALE

TRITONBENCH = Path(__file__).parents[3] / "TritonBench/data/TritonBench_G_v1"

COPY = """\
@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(x + offsets, mask=offsets < n), mask=offsets < n)

def run(x, n):
    out = torch.zeros_like(x)
    copy[(1,)](x, out, n, 256)
    return out
"""
ROWS = """\
@triton.jit
def centre(x, n, BLOCK: tl.constexpr):
    row = x + tl.program_id(0) * n + tl.arange(0, BLOCK)
    values = tl.load(row)
    tl.store(row, values - tl.sum(values, 0) / n)

def run(x, n):
    BLOCK = triton.next_power_of_2(n)
    centre[(4097,)](x, n, BLOCK)
"""
UPCAST = MATMUL.replace("< M)", "< M).to(tl.float32)").replace("< N)", "< N).to(tl.float32)")
ACCUMULATE = COPY.replace("tl.store", "tl.atomic_add")


def rewritten(source, family, size=1024, dtype="float16"):
    profiles = FakeJudge(source, [(size,)], dtype=dtype).profile([source])[0]
    return next((result for strategy, result in rewrites(source, profiles).items() if strategy.family == family), None)


def test_a_fill_or_a_copy_that_is_overwritten_goes():
    unfilled = COPY.replace("zeros_like", "empty_like")
    assert rewritten(COPY, "remove_host_work") == unfilled
    assert rewritten(COPY.replace("torch.zeros_like(x)", "x.clone()"), "remove_host_work") == unfilled


def test_an_upcast_moves_to_the_readers_that_still_need_it():
    assert rewritten(UPCAST, "native_dot_inputs") == MATMUL
    also_summed = UPCAST.replace("tl.dot(left, right)", "tl.dot(left, right) + tl.sum(left)")
    assert "tl.dot(left, right) + tl.sum(left.to(tl.float32))" in rewritten(also_summed, "native_dot_inputs")
    assert rewritten(UPCAST, "native_dot_inputs", dtype="int8") is None


def test_the_flag_of_an_idle_mask_follows_the_size_and_a_tuned_block():
    source = rewritten(SCALE, "mask_elision")
    flags = [
        settings(launches_of(text, size))["N_DIVIDES_BY_BLOCK"]
        for text, size in ((source, 1024), (source, 1025), (find_knobs(source).apply({"BLOCK": 2048}), 1024))
    ]
    assert flags == [True, False, False]
    assert rewritten(SCALE, "mask_elision", size=1000) is None


def test_stacked_rows_cover_the_grid_and_keep_the_row_whole():
    source = rewritten(ROWS, "rows_per_program", size=64)
    assert [launches_of(source, size)[0].grid[0] for size in (64, 2**15)] == [129, 4097]
    assert [knob.name for knob in find_knobs(source).knobs] == ["ROWS_PER_PROGRAM", "num_warps"]
    assert rewritten(ROWS, "rows_per_program", size=2**15) is None


def test_a_pipelined_loop_is_not_left_with_one_stage():
    source = rewritten(COPY.replace("n, 256)", "n, 256, num_stages=1)"), "pipelining")
    assert launches_of(source, 64)[0].constants["num_stages"] == 3


def test_a_fixed_config_is_the_one_that_was_chosen():
    source = rewritten(AUTOTUNED_MATMUL, "fixed_config")
    assert "autotune" not in source
    assert settings(launches_of(source, 64)) == settings(launches_of(AUTOTUNED_MATMUL, 64))


def test_a_fixed_config_keeps_its_hook():
    hooked = AUTOTUNED_MATMUL.replace("num_stages=2)", "num_stages=2, pre_hook=print)")
    source = rewritten(hooked, "fixed_config")
    assert source.count("triton.Config") == source.count("pre_hook=print") == 1
    assert rewritten(source, "fixed_config") is None


@pytest.mark.parametrize(
    ("source", "family", "knob"),
    [(MATMUL, "program_order", "GROUP_SIZE_M"), (COPY, "pipelining", "num_stages")],
)
def test_the_number_that_a_rewrite_brings_is_a_knob(source, family, knob):
    tuned = find_knobs(rewritten(source, family)).apply({knob: 2})
    assert launches_of(tuned, 64)[0].constants[knob] == 2


@pytest.mark.parametrize(
    ("family", "source", "old", "new"),
    [
        ("remove_host_work", COPY, "tl.store", "tl.atomic_add"),
        ("remove_host_work", COPY, "tl.load(x", "tl.load(out"),
        ("remove_host_work", COPY, "out + offsets", "out + tl.load(x + offsets)"),
        ("remove_host_work", COPY, "    copy[", "    out.add_(1)\n    copy["),
        ("remove_host_work", COPY, "    copy[", "    if n != 7:\n        copy["),
        ("remove_host_work", COPY, "    for start", "    if n == 7:\n        return\n    for start"),
        ("native_dot_inputs", UPCAST, "< N).to(tl.float32)", "< N) * 0.5"),
        ("native_dot_inputs", UPCAST, "        total +=", "        left *= 0.3\n        total +="),
        ("mask_elision", SCALE, "triton.cdiv(n, BLOCK)", "triton.cdiv(n, BLOCK) + 1"),
        ("mask_elision", SCALE, "triton.cdiv(n, BLOCK)", "triton.cdiv(2 * n, BLOCK)"),
        ("mask_elision", SCALE, "    tl.store", "    offsets += 1\n    tl.store"),
        ("mask_elision", COPY, "range(0, n,", "range(3, n,"),
        ("mask_elision", COPY, "        offsets =", "        n -= 1\n        offsets ="),
        ("pipelining", COPY, "tl.load(x", "tl.load(out"),
        ("fewer_atomics", ACCUMULATE, "tl.atomic_add", "ticket = tl.atomic_add"),
        (
            "fewer_atomics",
            ACCUMULATE,
            "        tl.atomic_add",
            "        tl.load(out, volatile=True)\n        tl.atomic_add",
        ),
        ("rows_per_program", ROWS, "    tl.store", "    while tl.program_id(0) > n:\n        tl.store"),
        ("rows_per_program", ROWS, "tl.sum(", "tl.sort("),
        ("program_order", MATMUL, "tl.program_id(1) * BN + ", ""),
    ],
)
def test_a_rewrite_declines_what_it_could_break(family, source, old, new):
    assert rewritten(source, family)
    assert rewritten(source.replace(old, new), family) is None


@pytest.mark.skipif(not TRITONBENCH.is_dir(), reason="the TritonBench submodule is not checked out")
def test_rewrites_of_a_quarter_of_tritonbench_are_valid_python():
    families = set()
    for path in sorted(TRITONBENCH.glob("*.py"))[::4]:
        for strategy, source in rewrites(path.read_text(encoding="utf-8")).items():
            compile(source, path.name, "exec")
            families.add(strategy.family)
    assert len(families) >= 5


def test_a_zero_fill_stays_where_a_pointer_is_moved_on_by_a_loaded_offset():
    moved = COPY.replace("    for start", "    out += tl.load(x).to(tl.int32)\n    for start")
    assert rewritten(moved, "remove_host_work") is None
