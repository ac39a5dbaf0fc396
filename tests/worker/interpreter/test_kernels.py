"""Whole kernels against torch."""

import time

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from teco.worker.interpreter import KernelAssertion, TooSlow, UnsupportedKernel, load_kernel, run_kernel
from tests.worker.interpreter import kernels
from tests.worker.interpreter.launching import (
    assert_same,
    bind,
    buffer_of,
    compile_ir,
    kernel_of,
    launch,
    randint,
    randn,
)

pytestmark = pytest.mark.usefixtures("either_grouping")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_softmax(dtype):
    x = randn(37, 100, dtype=dtype)
    out = torch.empty_like(x)
    launch(kernels.softmax, 37, x, out, 100, BLOCK=128, masked_fill="nan")
    torch.testing.assert_close(out, x.softmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_matmul_with_ragged_edges(dtype):
    a, b, c = randn(70, 45, dtype=dtype), randn(45, 50, dtype=dtype, seed=1), torch.empty(70, 50)
    launch(kernels.matmul, (3, 2), a, b, c, 70, 50, 45, TILE=32, DEPTH=32, PRECISION="ieee")
    torch.testing.assert_close(c, a.float() @ b.float())


def test_causal_attention_with_block_pointers():
    q, k, v = (randn(3, 50, 16, dtype=torch.float16, seed=seed) for seed in range(3))
    out = torch.empty_like(q)
    launch(kernels.causal_attention, (4, 3), q, k, v, out, 50, D=16, TILE=16, masked_fill="nan")
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)


@triton.jit(noinline=True)
def divide(a, b):
    if b == 0:
        return -1, -1
    return a // b, a % b


@triton.jit
def control_flow(Out, limit):
    number = tl.program_id(0)
    if number >= limit:
        return
    steps, value = 0, number + 1
    while value != 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        steps += 1
    digits = 0
    for digit in range(number, 0, -2):
        digits = digits * 10 + digit
    quotient, remainder = divide(steps, number)
    row = Out + (tl.program_id(1) * tl.num_programs(0) + number) * 4
    tl.store(row, steps + tl.program_id(1))
    tl.store(row + 1, digits)
    tl.store(row + 2, quotient)
    tl.store(row + 3, remainder)


def test_loops_branches_calls_and_early_return():
    out = torch.zeros(2, 6, 4, dtype=torch.int32)
    launch(control_flow, (6, 2), out, 5)
    assert out[0].tolist() == [
        [0, 0, -1, -1],
        [1, 1, 1, 0],
        [7, 2, 3, 1],
        [2, 31, 0, 2],
        [5, 42, 1, 1],
        [0] * 4,
    ]
    assert out[1, :, 0].tolist() == [1, 2, 8, 3, 6, 0]


@triton.jit
def fibonacci(Out, rounds):
    a, b = tl.program_id(0), 1
    for _ in range(rounds):
        a, b = b, a + b
    tl.store(Out + tl.program_id(0), a)


@pytest.mark.parametrize(("rounds", "expected"), [(0, [0, 1]), (10, [55, 89])])
def test_carried_values_change_together(rounds, expected):
    out = torch.empty(2, dtype=torch.int32)
    launch(fibonacci, 2, out, rounds)
    assert out.tolist() == expected


@triton.jit
def transpose_by_descriptors(X, Out, Sums, rows, columns, PADDING: tl.constexpr):
    source = tl.make_tensor_descriptor(X, [rows, columns], [columns, 1], [8, 8], padding_option=PADDING)
    target = tl.make_tensor_descriptor(Out, [columns, rows], [rows, 1], [8, 8])
    sums = tl.make_tensor_descriptor(Sums, [8, 8], [8, 1], [8, 8])
    row, column = tl.program_id(0) * 8, tl.program_id(1) * 8
    block = source.load([row, column])
    target.store([column, row], block.T)
    sums.atomic_add([0, 0], block)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("padding", "value"), [("zero", 0.0), ("nan", torch.nan)])
def test_descriptors_made_on_the_device(capability, padding, value):
    x, out, sums = randn(12, 20), torch.empty(20, 12), torch.zeros(8, 8)
    launch(transpose_by_descriptors, (2, 3), x, out, sums, 12, 20, PADDING=padding, capability=capability)
    assert_same(out, x.T)
    padded = torch.nn.functional.pad(x, (0, 4, 0, 4), value=value)
    torch.testing.assert_close(sums, padded.view(2, 8, 3, 8).sum((0, 2)), equal_nan=True)


@triton.jit
def double_by_descriptor(X):
    corner = [tl.program_id(0) * 8, 0]
    X.store(corner, X.load(corner) * 2)


def test_descriptor_made_on_the_host():
    x = randn(12, 8)
    launch(double_by_descriptor, 2, TensorDescriptor.from_tensor(x, [8, 8]))
    assert_same(x, randn(12, 8) * 2)


@triton.jit
def sum_of_tensors(Table, Out):
    pointers = tl.load(Table + tl.arange(0, 2)).to(tl.pointer_type(tl.float32))
    tl.store(Out + tl.program_id(0), tl.sum(tl.load(pointers + tl.program_id(0))))


def test_pointer_table():
    tensors, out = [randn(5), randn(9, seed=1)[4:]], torch.empty(5)
    buffers = [buffer_of(tensor) for tensor in tensors]

    def find_buffer(address):
        return next((b for b in buffers if 0 <= address - b.address < b.nbytes), None)

    table = torch.tensor([tensor.data_ptr() for tensor in tensors])
    launch(sum_of_tensors, 5, table, out, find_buffer=find_buffer)
    assert_same(out, tensors[0] + tensors[1])
    kernel = kernel_of(sum_of_tensors, table, out)
    assert (kernel.reads_indirectly, kernel.writes_indirectly) == (True, False)


@triton.jit
def route(A, B, Even, Odd, Index):
    lanes, number = tl.arange(0, 4), tl.program_id(0)
    x = tl.load(tl.where(lanes < 2, A, B) + lanes)
    target = Even if number % 2 == 0 else Odd
    tl.store(target + number // 2 * 4 + tl.load(Index + lanes), x + number)


def test_pointers_chosen_by_lane_and_by_program():
    a, b, even, odd = torch.zeros(4), torch.full((4,), 10.0), torch.empty(2, 4), torch.empty(2, 4)
    arguments = (a, b, even, odd, torch.tensor([3, 2, 1, 0]))
    launch(route, 4, *arguments)
    assert even.tolist() == [[10, 10, 0, 0], [12, 12, 2, 2]]
    assert odd.tolist() == [[11, 11, 1, 1], [13, 13, 3, 3]]
    kernel = kernel_of(route, *arguments)
    assert (kernel.name, kernel.read_arguments, kernel.written_arguments) == ("route", {0, 1, 4}, {2, 3})


@triton.jit
def clear_low_bytes(X):
    word = X + tl.program_id(0)
    tl.store(word, tl.load(word) + 256)
    tl.store(word.to(tl.pointer_type(tl.int8)), 0)
    tl.store(word, tl.load(word) + 1)


def test_pointer_casts_between_sizes():
    x = torch.tensor([0x1234, 0x5678], dtype=torch.int32)
    launch(clear_low_bytes, 2, x)
    assert x.tolist() == [0x1301, 0x5701]


@triton.jit
def scatter(Out, Index, Values, ATOMIC: tl.constexpr):
    offsets = tl.program_id(0) * 16 + tl.arange(0, 16)
    target, values, mask = Out + tl.load(Index + offsets), tl.load(Values + offsets), offsets < 60
    if ATOMIC == "sum":
        tl.atomic_add(target, values, mask)
    elif ATOMIC == "amax":
        tl.atomic_max(target, values, mask)
    else:
        tl.atomic_min(target, values, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64, torch.float64])
@pytest.mark.parametrize("kind", ["sum", "amax", "amin"])
def test_atomics_with_duplicate_addresses(kind, dtype):
    index, values, out = (
        randint(0, 7, 64),
        randint(-50, 50, 64, dtype=dtype, seed=1),
        torch.ones(7, dtype=dtype),
    )
    expected = out.scatter_reduce(0, index[:60].long(), values[:60], kind)
    launch(scatter, 4, out, index, values, ATOMIC=kind)
    assert_same(out, expected)


def test_half_atomics_round_after_each_addition():
    out = torch.tensor([2040.0], dtype=torch.float16)
    launch(scatter, 4, out, torch.zeros(64, dtype=torch.int32), torch.ones(64).half(), ATOMIC="sum")
    assert out.item() == 2048


@triton.jit
def take_tickets(State, Tickets):
    lanes, same = tl.arange(0, 4), tl.zeros((4,), tl.int32)
    tl.store(Tickets + tl.program_id(0) * 4 + lanes, tl.atomic_add(State + same, 1))
    tl.atomic_or(State + 1 + same, 1 << (lanes + 4 * tl.program_id(0)))
    tl.atomic_and(State + 2 + same, ~(1 << lanes))
    tl.atomic_xor(State + 3, 5)
    tl.atomic_xchg(State + 4, 9)
    tl.atomic_cas(State + 5 + same, lanes, lanes + 1)


def test_atomics_return_old_values_and_count_every_program():
    state, tickets = torch.tensor([0, 0, 255, 0, 0, 0]).int(), torch.empty(12, dtype=torch.int32)
    launch(take_tickets, 3, state, tickets)
    assert tickets.tolist() == list(range(12))
    assert state.tolist() == [12, 0xFFF, 0xF0, 5, 9, 4]


@triton.jit
def checked(X):
    tl.device_assert(tl.load(X + tl.program_id(0)) > 0, "must be positive")


def test_device_assertion_names_the_program():
    launch(checked, 2, torch.tensor([1, 1, -1]), debug=True)
    with pytest.raises(KernelAssertion, match=r"program \(2, 0, 0\): must be positive"):
        launch(checked, 3, torch.tensor([1, 1, -1]), debug=True)


def test_deadline_stops_a_long_loop():
    with pytest.raises(TooSlow):
        launch(fibonacci, 1, torch.empty(1, dtype=torch.int32), 2**31 - 1, deadline=time.monotonic() + 0.2)


def test_a_loop_that_could_not_end_in_time_does_not_wait_for_the_deadline():
    deadline = time.monotonic() + 30
    with pytest.raises(TooSlow):
        launch(fibonacci, 1, torch.empty(1, dtype=torch.int32), 2**31 - 1, deadline=deadline)
    assert time.monotonic() < deadline


def test_empty_grid_runs_nothing():
    out = torch.zeros(1, dtype=torch.int32)
    launch(fibonacci, 0, out, 3)
    assert out.item() == 0


def test_what_cannot_be_run_is_refused_by_name():
    arguments = (torch.zeros(1, dtype=torch.int32), 3)
    kernel = load_kernel(compile_ir(fibonacci, *arguments).replace("arith.addi", "arith.novel"))
    with pytest.raises(UnsupportedKernel, match=r"arith\.novel"):
        run_kernel(kernel, (1, 1, 1), bind(arguments))
    with pytest.raises(UnsupportedKernel, match="cannot parse"):
        load_kernel("module {\n  tt.func public @k() {\n")
    with pytest.raises(UnsupportedKernel, match="`Out` has no contents"):
        launch(fibonacci, 1, torch.empty(1, dtype=torch.int32, device="meta"), 3)
