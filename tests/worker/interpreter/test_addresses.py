"""check_addresses, on tensors without contents and far too large to run."""

import pytest
import torch
import triton
import triton.language as tl

from tests.worker.interpreter import kernels
from tests.worker.interpreter.launching import address_hazards_of


def meta(*shape, dtype=torch.float16):
    return torch.empty(*shape, dtype=dtype, device="meta")


def kinds(function, grid, *arguments, **constants):
    return [hazard.kind for hazard in address_hazards_of(function, grid, *arguments, **constants)]


@triton.jit
def fill_rows(X, stride, WIDEN: tl.constexpr):
    row = tl.program_id(0)
    if WIDEN == "before":
        start = row.to(tl.int64) * stride
    elif WIDEN == "after":
        start = (row * stride).to(tl.int64)
    elif WIDEN == "and narrow":
        start = (row.to(tl.int64) * stride).to(tl.int32)
    elif WIDEN == "unsigned":
        start = row.to(tl.uint32) * stride.to(tl.uint32)
    else:
        start = row * stride
    tl.store(X + (start + tl.arange(0, 64)), 0.0)


@pytest.mark.parametrize(
    ("widen", "rows", "wraps"),
    [
        ("never", 2**15, False),
        ("never", 2**15 + 1, True),
        ("never", 2**16 + 1, True),  # all the way round, and so in bounds
        ("after", 2**15 + 1, True),
        ("and narrow", 2**15 + 1, True),
        ("unsigned", 2**16, False),
        ("unsigned", 2**16 + 1, True),
        ("before", 2**20, False),
    ],
)
def test_overflow_in_the_last_program(widen, rows, wraps):
    hazards = address_hazards_of(fill_rows, rows, meta(rows, 2**16), 2**16, WIDEN=widen)
    assert [hazard.kind for hazard in hazards] == ["int32_overflow"] * wraps
    assert all(f"program ({rows - 1}, 0, 0) writes" in hazard.message for hazard in hazards)


@triton.jit
def fill_share(X, rows, share, stride):
    first = tl.program_id(0) * share
    for row in range(first, min(first + share, rows)):
        tl.store(X + row * stride + tl.arange(0, 64), 0.0)


@pytest.mark.parametrize("programs", [132, 4224, 30_000])
@pytest.mark.parametrize(("rows", "wraps"), [(2**13, False), (2**13 + 1, True)])
def test_overflow_before_programs_that_get_no_rows(programs, rows, wraps):
    found = kinds(fill_share, programs, meta(rows, 2**18), rows, triton.cdiv(rows, programs), 2**18)
    assert found == ["int32_overflow"] * wraps


@triton.jit
def fill_pairs(X, pairs, HOW: tl.constexpr, WIDEN: tl.constexpr):
    size = 2 * (pairs.to(tl.int64) if WIDEN else pairs)
    at = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)
    if HOW == "mask":
        tl.store(X + at[None, :], 0.0, (at < size)[None, :] & (at >= 0)[None, :])
    elif HOW == "condition":
        if size > 64:
            tl.store(X + at, 0.0)
    else:
        for _ in range(tl.minimum(size, 2)):
            tl.store(X + at, 0.0)


@pytest.mark.parametrize("how", ["mask", "condition", "loop bound"])
@pytest.mark.parametrize(
    ("pairs", "widen", "wraps"), [(2**29, False, False), (2**30, False, True), (2**30, True, False)]
)
def test_overflow_that_only_skips_work(how, pairs, widen, wraps):
    hazards = address_hazards_of(fill_pairs, pairs // 32, meta(2 * pairs), pairs, HOW=how, WIDEN=widen)
    assert [(each.kind, f"wrong {how}," in each.message) for each in hazards] == [("int32_overflow", True)] * wraps


@triton.jit
def drop_some(X, HOW: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)
    if HOW == "product":
        keep = at.to(tl.int32) * 1103515245 + 12345 > 0
    elif HOW == "low half":
        keep = (at * 6364136223846793005).to(tl.int32) > 0
    else:
        keep = (tl.arange(0, 64) << 26) < 0
    tl.store(X + at, 0.0, keep)


@pytest.mark.parametrize("how", ["product", "low half", "shift"])
@pytest.mark.parametrize("size", [2**16, 2**31])
def test_a_hash_may_wrap_in_a_mask(how, size):
    assert kinds(drop_some, size // 64, meta(size), HOW=how) == []


def test_last_round_of_a_long_loop_is_reached():
    size, depth = 256, 1_000_003
    tiles = {"TILE": 64, "DEPTH": 32, "PRECISION": None}
    a, c = meta(size, depth), meta(size, size)
    assert kinds(kernels.matmul, (4, 4), a, meta(depth, size), c, size, size, depth, **tiles) == []
    (hazard,) = address_hazards_of(kernels.matmul, (4, 4), a, meta(depth - 1, size), c, size, size, depth, **tiles)
    assert f"element {(depth - 1) * size} of `B`" in hazard.message


@pytest.mark.parametrize(("heads", "expected"), [(8, set()), (9, {"out_of_bounds"})])
def test_block_pointers_are_followed(heads, expected):
    tensors = [meta(8, 100_001, 64)] * 4
    assert set(kinds(kernels.causal_attention, (1563, heads), *tensors, 100_001, D=64, TILE=64)) == expected


@triton.jit
def walk(X, rounds, step, HOW: tl.constexpr):
    offset, pointer = 0, X
    for i in range(rounds):
        tl.store(pointer + offset, 0.0)
        if HOW == "offset":
            offset += step
        elif HOW == "pointer":
            pointer += step
        else:
            pointer += tl.where(i % 2 == 0, step, -step)


def test_carried_offset_wraps_but_a_carried_pointer_does_not():
    assert kinds(walk, 1, meta(2**32), 2**16, 2**16, HOW="offset") == ["int32_overflow"]
    assert kinds(walk, 1, meta(2**32), 2**16, 2**16, HOW="pointer") == []


def test_irregular_steps_are_not_extrapolated():
    assert kinds(walk, 1, meta(9), 1000, 8, HOW="back and forth") == []


@triton.jit
def data_dependent(X, Index, HOW: tl.constexpr):
    index = tl.load(Index + tl.program_id(0))
    if HOW == "offset":
        tl.store(X + index, 0.0)
    elif HOW == "mask":
        tl.store(X + 100, 0.0, mask=index > 0)
    elif HOW == "loop":
        for _ in range(index):
            tl.store(X + 100, 0.0)
    elif HOW == "branch":
        if index > 0:
            tl.store(X + 100, 0.0)
    else:
        if index == 0:
            return
        tl.store(X + 100, 0.0)


@pytest.mark.parametrize("how", ["offset", "mask", "loop", "branch", "return"])
def test_only_known_data_is_judged(how):
    assert kinds(data_dependent, 2, meta(8), meta(2, dtype=torch.int32), HOW=how) == []
    assert kinds(data_dependent, 2, meta(8), torch.tensor([0, 0]).int(), HOW=how) == []
    assert kinds(data_dependent, 2, meta(8), torch.tensor([0, 100]).int(), HOW=how) == ["out_of_bounds"]


@triton.jit
def masked_wrap(X, stride):
    rows = tl.arange(0, 8)
    tl.store(X + rows * stride, 0.0, mask=rows < 2)


def test_masked_lanes_may_wrap():
    assert kinds(masked_wrap, 1, meta(2**31), 2**30) == []
