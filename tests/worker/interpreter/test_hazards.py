"""Each hazard, and the honest kernels that look like it."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from teco.worker.interpreter import UnsupportedKernel
from tests.worker.interpreter.launching import assert_same, hazards_of, launch, randint, randn

pytestmark = pytest.mark.usefixtures("either_grouping")


def kinds(hazards):
    return {hazard.kind for hazard in hazards}


def integers(count):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def copy(Source, Target, shift, limit):
    offsets = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(Target + offsets, tl.load(Source + offsets + shift, mask=offsets < limit))


def test_out_of_bounds_load_is_described_and_gives_the_fill():
    source, target = randn(20), torch.empty(24)
    (hazard,) = hazards_of(copy, 3, source, target, 0, 24, masked_fill="nan")
    assert (hazard.kind, hazard.line) == ("out_of_bounds", copy.fn.__code__.co_firstlineno + 3)
    assert f"copy, line {hazard.line}: program (2, 0, 0) reads element 20 of `Source`" in hazard.message
    assert "0 to 19" in hazard.message
    assert_same(target, torch.cat([source, torch.full((4,), torch.nan)]))


def test_out_of_bounds_store_is_suppressed():
    memory = torch.zeros(24).numpy()
    (hazard,) = hazards_of(copy, 3, torch.ones(24), torch.from_numpy(memory[:20]), 0, 24)
    assert "writes element 20 of `Target`" in hazard.message
    assert memory.tolist() == [1] * 20 + [0] * 4


@pytest.mark.parametrize("shift", [-1, 2**40, -(2**62)])
def test_wild_addresses_do_not_crash(shift):
    assert kinds(hazards_of(copy, 3, randn(24), torch.empty(24), shift, 24)) == {"out_of_bounds"}


def test_access_is_judged_against_the_storage_that_it_came_from():
    source, neighbour, target = randn(32), randn(32), torch.empty(8)
    launch(copy, 1, source[8:16], target, -8, 8)
    distance = (neighbour.data_ptr() - source.data_ptr()) // 4
    assert kinds(hazards_of(copy, 1, source, neighbour, distance, 8)) == {"out_of_bounds"}


def test_empty_tensor_is_fine_while_masked():
    launch(copy, 1, torch.empty(0), torch.empty(8), 0, 0)
    assert "is empty" in hazards_of(copy, 1, torch.empty(0), torch.empty(8), 0, 1)[0].message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn, torch.int8, torch.int64])
def test_masked_lanes_without_other_get_the_fill(dtype):
    seen = {}
    for fill in ("zero", "nan", "large"):
        target = torch.empty(8, dtype=dtype)
        launch(copy, 1, torch.ones(5).to(dtype), target, 0, 5, masked_fill=fill)
        assert target.double()[:5].tolist() == [1] * 5
        seen[fill] = target.double()[7]
    assert seen["zero"] == 0
    assert seen["nan"].isnan() if dtype.is_floating_point else seen["nan"] < -50
    assert 50 < seen["large"] < torch.inf


@triton.jit
def read_block(Source, Target, PADDING: tl.constexpr):
    block = tl.make_block_ptr(Source, (5,), (1,), (0,), (8,), (0,))
    tl.store(Target + tl.arange(0, 8), tl.load(block, boundary_check=(0,), padding_option=PADDING))


@pytest.mark.parametrize(("padding", "is_poisoned"), [("", True), ("zero", False)])
def test_block_pointer_without_padding_gets_the_fill(padding, is_poisoned):
    target = torch.empty(8)
    launch(read_block, 1, torch.ones(5), target, PADDING=padding, masked_fill="nan")
    assert target.isnan().tolist() == [False] * 5 + [is_poisoned] * 3


@triton.jit
def all_write(Out, Copies, step):
    tl.store(Out, 7 + tl.program_id(0) * step)
    tl.store(Copies + tl.program_id(0), tl.load(Out))


def test_different_writes_race_and_identical_ones_do_not():
    hazard = hazards_of(all_write, 4, integers(1), integers(4), 1)[0]
    assert hazard.kind == "race"
    assert "writes element 0 of `Out`, which program (" in hazard.message
    assert "with a different value" in hazard.message
    launch(all_write, 4, integers(1), integers(4), 0)


@pytest.mark.parametrize("shift", [-8, -1, 1, 8])
def test_reading_what_another_program_writes_is_a_race(shift):
    memory = randn(40)
    (hazard,) = hazards_of(copy, 3, memory[8:], memory[8:], shift, 24)
    assert hazard.kind == "race"


def test_in_place_work_is_no_race():
    memory = randn(48)
    launch(copy, 3, memory, memory, 0, 24)
    launch(copy, 3, memory, memory, 24, 24)
    launch(copy, 1, memory, memory, 1, 8)


@triton.jit
def publish_then_read(Scratch, Out, step):
    tl.store(Scratch + tl.program_id(0), tl.program_id(0) + 1)
    tl.store(Out + tl.program_id(0), tl.load(Scratch + (tl.program_id(0) + step) % 4))


def test_scratch_is_private_to_its_program():
    launch(publish_then_read, 4, integers(4), integers(4), 0)
    assert kinds(hazards_of(publish_then_read, 4, integers(4), integers(4), 1)) == {"race"}


@triton.jit
def accumulate(Total, Seen, HOW: tl.constexpr):
    if HOW == "plain":
        tl.store(Total, tl.load(Total) + 1)
    else:
        if HOW == "cleared by the first program":
            tl.store(Total, 0, mask=tl.program_id(0) == 0)
        tl.atomic_add(Total, 1)
        if HOW == "read too early":
            tl.store(Seen + tl.program_id(0), tl.load(Total))


@pytest.mark.parametrize("how", ["plain", "cleared by the first program", "read too early", "atomic"])
def test_only_atomics_may_share_a_sum(how):
    expected = set() if how == "atomic" else {"race"}
    assert kinds(hazards_of(accumulate, 4, integers(1) + 5, integers(4), HOW=how)) == expected


@triton.jit
def locked_sum(X, Total, Lock, HOW: tl.constexpr):
    lanes = tl.arange(0, 8)
    partial = tl.load(X + tl.program_id(0) * 8 + lanes)
    order: tl.constexpr = "relaxed" if HOW == "relaxed" else "acq_rel"
    while tl.atomic_cas(Lock, 0, 1, sem=order) == 1:
        pass
    if tl.load(Lock + 1) == 0:
        tl.atomic_xchg(Lock + 1, 1, sem=order)
    else:
        partial += tl.load(Total + lanes)
    if HOW == "unlocked early":
        tl.atomic_xchg(Lock, 0)
    tl.store(Total + lanes, partial)
    if HOW == "unlocked by a store":
        tl.store(Lock, 0)
    elif HOW == "sound" or HOW == "relaxed":
        tl.atomic_xchg(Lock, 0, sem=order)


@pytest.mark.parametrize("how", ["sound", "unlocked by a store"])
def test_lock_protects_its_section(how):
    x, total = randn(5, 8), torch.empty(8)
    launch(locked_sum, 5, x, total, integers(2), HOW=how)
    torch.testing.assert_close(total, x.sum(0))


@pytest.mark.parametrize("how", ["unlocked early", "relaxed"])
def test_broken_lock_is_a_race(how):
    assert kinds(hazards_of(locked_sum, 5, randn(5, 8), torch.empty(8), integers(2), HOW=how)) == {"race"}


def test_lock_that_is_never_released_does_not_hang():
    with pytest.raises(UnsupportedKernel, match="waits for a program"):
        launch(locked_sum, 2, randn(2, 8), torch.empty(8), integers(2), HOW="kept")


@triton.jit
def last_program_reduces(Partials, Counter, Out, COUNTED: tl.constexpr):
    tl.store(Partials + tl.program_id(0), tl.program_id(0) + 1)
    position = tl.atomic_add(Counter, 1) if COUNTED else tl.program_id(0)
    if position == tl.num_programs(0) - 1:
        tl.store(Out, tl.sum(tl.load(Partials + tl.arange(0, 4))))
        tl.store(Counter, 0)


def test_last_program_must_be_found_by_a_counter():
    out = integers(1)
    launch(last_program_reduces, 4, integers(4), integers(1), out, COUNTED=True)
    assert out.item() == 10
    assert kinds(hazards_of(last_program_reduces, 4, integers(4), integers(1), out, COUNTED=False)) == {"race"}


@triton.jit
def relay(Flags, Values, step):
    number = tl.program_id(0)
    tries = 0
    while tl.load(Flags + number + step, volatile=True) == 0:
        tries += 1
    tl.store(Values + number + 1, tl.load(Values + number) + tries + 1)
    tl.store(Flags + number + 1, 1)


def test_waiting_works_only_for_earlier_programs():
    flags, values = torch.tensor([1, 0, 0, 0, 0]).int(), integers(4)
    launch(relay, 3, flags.clone(), values, 0)
    assert values.tolist() == [0, 1, 2, 3]
    with pytest.raises(UnsupportedKernel, match="waits for a program"):
        launch(relay, 3, flags, values, 2)


@triton.jit
def strided(X, Out, stride):
    tl.store(Out + tl.program_id(0), tl.load(X + tl.program_id(0) * stride * stride))


@pytest.mark.parametrize("stride", [50_000, 65_536])
def test_wrapped_offset_is_named_even_if_it_lands_in_bounds(stride):
    (hazard,) = hazards_of(strided, 2, randn(8), torch.empty(2), stride)
    assert hazard.kind == "int32_overflow"
    assert f"of `X` instead of element {stride**2}" in hazard.message


@triton.jit
def hashed(X, Out, multiplier):
    keys = tl.arange(0, 8) * multiplier * multiplier
    slots = (keys & 3) + (keys.to(tl.uint32) % 5).to(tl.int32)
    tl.store(Out + tl.arange(0, 8), tl.load(X + slots))


def test_hashes_may_wrap():
    launch(hashed, 1, randn(8), torch.empty(8), 1_000_003)


@triton.jit
def out_of_bounds_everywhere(X):
    tl.store(X + 10, 1)
    tl.store(X + 11, 1)
    tl.store(X + 12, 1)
    tl.store(X + 13, 1)
    tl.store(X + 14, 1)


def test_only_a_few_hazards_are_kept():
    assert len(hazards_of(out_of_bounds_everywhere, 100, integers(1))) == 3


@triton.jit
def shuffle(X, Reads, Writes, Out, N: tl.constexpr):
    offsets = (tl.program_id(0) * 2 + tl.program_id(1)) * N + tl.arange(0, N)
    reads, writes = tl.load(Reads + offsets), tl.load(Writes + offsets)
    tl.store(Out + offsets, tl.load(X + reads, mask=reads >= 0, other=0))
    if tl.program_id(1) < tl.num_programs(1):  # splits the programs into two groups
        tl.store(X + writes, offsets // N + 1, mask=writes >= 0)


def test_races_agree_with_their_definition_on_random_accesses():
    outcomes = []
    for seed in range(150):
        reads, writes = (randint(-30, 30, 4, 2, seed=seed + 1000 * side) for side in range(2))
        touched = [{*reads[p].tolist(), *writes[p].tolist()} for p in range(4)]
        pairs = itertools.permutations(range(4), 2)
        races = any(place >= 0 and place in touched[q] for p, q in pairs for place in writes[p].tolist())
        found = hazards_of(shuffle, (2, 2), integers(30), reads, writes, integers(8), N=2)
        assert kinds(found) == ({"race"} if races else set())
        outcomes.append(races)
    assert 20 < sum(outcomes) < 130


@pytest.mark.parametrize(("shift", "expected"), [(0, set()), (1, {"race"})])
def test_races_are_found_in_large_dense_blocks(shift, expected):
    places = torch.arange(4 * 4096).view(2, 2, 4096).transpose(0, 1).contiguous().int()
    memory, out = integers(4 * 4096 + 1), integers(4 * 4096)
    assert kinds(hazards_of(shuffle, (2, 2), memory, places + shift, places, out, N=4096)) == expected
    assert memory[places.long()].flatten(0, 1).unique(dim=1).tolist() == [[1], [2], [3], [4]]
