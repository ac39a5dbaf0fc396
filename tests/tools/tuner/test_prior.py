"""The order in which the prior puts configs that have not been compiled."""

from dataclasses import replace

import numpy as np
import pytest

from teco.hardware.gpus import find_gpu
from teco.records.work import Access
from teco.tools.knobs import find_knobs
from teco.tools.tuner.space import ConfigSpace
from tests.tools.fake_judge import FakeJudge
from tests.tools.sources import MATMUL, MATMUL_KERNEL, SCALE_KERNEL

SPLIT_SUM = """
@triton.jit
def total(x, parts, n, BLOCK: tl.constexpr, SPLITS: tl.constexpr, STAGE: tl.constexpr):
    split = tl.program_id(1)
    at = tl.arange(0, BLOCK)
    if STAGE == 0:
        for start in range(split, tl.cdiv(n, BLOCK), SPLITS):
            tl.store(parts + at, tl.load(x + start * BLOCK + at))
        return
    if split > 0:
        return
    for part in range(SPLITS):
        tl.store(x + at, tl.load(parts + part * BLOCK + at))


def run(x, rows, n):
    SPLITS = 8
    for stage in range(2):
        total[(rows, SPLITS)](x, x, n, BLOCK=1024, SPLITS=SPLITS, STAGE=stage)
"""


def cycles(source, sizes, *configs, dtype="float16", gpu="a100", **work):
    [start] = FakeJudge(source, [sizes], dtype=dtype).profile([source])[0]
    start = replace(start, launches=tuple(replace(each, work=replace(each.work, **work)) for each in start.launches))
    space = ConfigSpace(find_knobs(source, [start], "run"), [start], find_gpu(gpu), None)
    rows = np.array([space.row(config) for config in configs], dtype=float)
    return np.exp(space.outlook(space.values(rows, 0), 0).log_cycles)


def test_a_deep_tile_is_slow_only_on_the_fma_units():
    deep, shallow = ({"BM": 128, "BN": 64, "BK": depth, "num_stages": 2} for depth in (128, 16))
    on_fma = cycles(MATMUL, (4096,), deep, shallow, dtype="float32", fma_dot_flops=1e9)
    on_tensor_cores = cycles(MATMUL, (4096,), deep, shallow, dtype="float32", tensor_flops=1e9)
    assert on_fma[0] > 2 * on_fma[1] and on_tensor_cores[0] < 1.5 * on_tensor_cores[1]


def test_the_loads_that_an_operand_is_computed_from_take_shared_memory():
    source = MATMUL.replace("tl.dot(left, right)", "tl.dot(left, (right & 15) * 0.5)")
    too_many, enough = cycles(source, (4096,), *({"BM": 128, "BN": 128, "BK": 64, "num_stages": n} for n in (8, 4)))
    assert too_many > 2 * enough


def test_on_hopper_every_stage_holds_a_buffer():
    """Three copies of these tiles take 288 KB, and two fit."""
    configs = ({"BM": 128, "BN": 256, "BK": 128, "num_warps": 8, "num_stages": n} for n in (3, 2))
    too_many, enough = cycles(MATMUL, (4096,), *configs, gpu="h100")
    assert too_many > 1.5 * enough


def test_on_hopper_a_computed_operand_needs_a_buffer_of_its_own():
    source = MATMUL.replace("tl.dot(left, right)", "tl.dot(left, right * 0.5)")
    configs = ({"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": n} for n in (5, 4))
    too_many, enough = cycles(source, (4096,), *configs, gpu="h100")
    assert too_many > 1.5 * enough


def test_splits_divide_a_loop_and_only_one_program_combines_them():
    one, many = cycles(SPLIT_SUM, (4, 2**22), {"SPLITS": 1}, {"SPLITS": 64})
    assert one > 8 * many
    one, many = cycles(SPLIT_SUM, (4096, 2**20), {"SPLITS": 1}, {"SPLITS": 64})
    assert many == pytest.approx(one, rel=0.15)


def test_a_causal_loop_costs_the_same_on_either_axis_of_the_grid():
    causal = MATMUL.replace("range(0, K, BK)", "range(0, (tl.program_id(0) + 1) * BM, BK)")
    causal = causal.replace('triton.cdiv(n, meta["BN"])', "2")
    swapped = causal.replace("id(0)", "id(2)").replace("meta: (triton", "meta: (1, 2, triton").replace(", 2)\n", ")\n")
    configs = {"BM": 32}, {"BM": 128}
    assert cycles(swapped, (4096,), *configs) == pytest.approx(cycles(causal, (4096,), *configs))


def test_a_grid_that_was_overwritten_says_nothing_of_the_next_launch():
    source = f"""{MATMUL_KERNEL}

def run(x, n):
    BK = 32
    grid = (triton.cdiv(n, BK),)
    grid = (triton.cdiv(n, 64), triton.cdiv(n, 64))
    matmul[grid](x, x, x, n, n, n, BM=64, BN=64, BK=BK)
"""
    [use] = next(knob.uses for knob in find_knobs(source).knobs if knob.name == "BK")
    assert not use.divides_grid


@pytest.mark.parametrize(
    "lines",
    [
        ("def grid(meta):", "    return (triton.cdiv(n, BLOCK),)", "LAUNCH"),
        ("try:", "    grid = (triton.cdiv(n, BLOCK),)", "finally:", "    LAUNCH"),
    ],
)
def test_a_grid_that_replaces_a_placeholder_keeps_its_knob(lines):
    body = "\n    ".join(("BLOCK = 128", "grid = None", *lines)).replace("LAUNCH", "scale[grid](x, n, BLOCK=BLOCK)")
    assert "BLOCK" in [knob.name for knob in find_knobs(f"{SCALE_KERNEL}\n\ndef run(x, n):\n    {body}\n").knobs]


def test_a_short_reduction_is_fastest_in_one_warp():
    source = """
@triton.jit
def peak(x, N: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * N + tl.arange(0, N))
    tl.store(x + tl.program_id(0), tl.sum(tl.exp(row - tl.max(row))) + tl.min(row))


def run(x, rows, n):
    peak[(rows,)](x, N=n)
"""
    one, four = cycles(source, (2**20, 128), {"num_warps": 1}, {"num_warps": 4})
    assert four > 1.5 * one


@pytest.mark.parametrize(("tokens", "is_faster"), [(4, True), (128, False)])
def test_a_block_is_cut_to_a_loaded_length_that_the_stores_show(tokens, is_faster):
    source = """
@triton.jit
def mix(x, weights, n, BLOCK: tl.constexpr):
    rows, at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 128)
    total = tl.zeros([BLOCK, 128], tl.float32)
    for start in range(0, 4096, 128):
        total = tl.dot(total.to(tl.float16), tl.load(weights + start + at[:, None] + at[None, :]))
    tl.store(x + rows[:, None] * 128 + at[None, :], total, mask=rows[:, None] < tl.load(weights))


def run(x, n):
    mix[(2048, triton.cdiv(n, 128))](x, x, n, BLOCK=128)
"""
    store = Access("store", 8, "x", 2048 * tokens * 128 * 2, 2, 16, 8, 1.0)
    short, whole = cycles(source, (tokens,), {"BLOCK": 32}, {"BLOCK": 128}, accesses=(store,), programs=2048)
    assert (short < whole) == is_faster
