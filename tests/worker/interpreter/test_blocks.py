"""Reductions, scans and rearrangements against torch."""

import pytest
import torch
import triton
import triton.language as tl

from tests.worker.interpreter.launching import assert_same, launch, randint, randn


@triton.jit
def on_tiles(X, Out, F: tl.constexpr):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 16)[None, :]
    result = tl.ravel(F(tl.load(X + tl.program_id(0) * 64 + rows * 16 + columns)))
    tl.store(Out + tl.program_id(0) * result.numel + tl.arange(0, result.numel), result)


def check(function, x, expected):
    """x holds one 4 x 16 tile for each program."""
    out = torch.empty(expected.shape, dtype=expected.dtype)
    launch(on_tiles, len(x), x, out, F=function)
    assert_same(out, expected)


@triton.jit
def sum_down(x):
    return tl.sum(x, 0)


@triton.jit
def sum_across(x):
    return tl.sum(x, 1)


@triton.jit
def sum_of_broadcast(x):
    return tl.sum(tl.broadcast_to(tl.max(x, 1)[:, None], (4, 16)), 1) + tl.sum(tl.full((4, 8), 1, x.dtype), 1)


@triton.jit
def largest(x):
    return tl.max(x, 1)


@triton.jit
def where_largest(x):
    return tl.argmax(x, 1)


@triton.jit
def running_sum(x):
    return tl.cumsum(x, 1)


@triton.jit
def running_product_upward(x):
    return tl.cumprod(x, 0, reverse=True)


@triton.jit
def descending(x):
    return tl.sort(x, 1, descending=True)


@triton.jit
def flipped(x):
    return tl.flip(x, 1)


@triton.jit
def permuted(x):
    return tl.permute(tl.reshape(x, (4, 2, 8)), (2, 0, 1))


@triton.jit
def pairs_swapped(x):
    even, odd = tl.split(tl.reshape(x, (4, 8, 2)))
    return tl.interleave(odd, even)


@triton.jit
def followed_by_ones(x):
    return tl.cat(tl.ravel(x), tl.full((64,), 1, x.dtype), can_reorder=True)


@triton.jit
def gathered(x):
    return tl.gather(x, tl.abs(x).to(tl.int32), 1)


@triton.jit
def counted(x):
    flat = tl.ravel(x).to(tl.int32)
    return tl.histogram(flat, 4, mask=flat != 1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (sum_down, lambda x: x.sum(1)),
        (sum_across, lambda x: x.sum(2)),
        (sum_of_broadcast, lambda x: x.amax(2) * 16 + 8),
        (where_largest, lambda x: x.argmax(2)),  # the many ties go to the first
        (running_sum, lambda x: x.cumsum(2)),
        (running_product_upward, lambda x: x.flip(1).cumprod(1).flip(1)),
        (descending, lambda x: x.sort(2, descending=True).values),
        (flipped, lambda x: x.flip(2)),
        (permuted, lambda x: x.view(3, 4, 2, 8).permute(0, 3, 1, 2)),
        (pairs_swapped, lambda x: x.view(3, 4, 8, 2).flip(3)),
        (followed_by_ones, lambda x: torch.cat([x.flatten(1), torch.ones(3, 64)], 1)),
        (gathered, lambda x: x.gather(2, x.abs().long())),
        (counted, lambda x: torch.stack([(x == bin).sum((1, 2)) * (bin != 1) for bin in range(4)], 1)),
    ],
    ids=lambda value: value.__name__.strip("<>"),
)
def test_block_operation(function, reference, dtype):
    x = randint(-5, 6, 3, 4, 16, dtype=dtype)
    check(function, x, reference(x).to(dtype))


def test_max_ignores_nan_unless_there_is_nothing_else():
    x = randn(1, 4, 16)
    expected = x[..., 1:].amax(2)
    x[..., 0] = x[0, 3] = expected[0, 3] = torch.nan
    check(largest, x, expected)


def test_half_sum_rounds_at_each_step():
    x = torch.zeros(1, 4, 16, dtype=torch.float16)
    x[..., :3] = torch.tensor([2048, 1, 1])
    check(sum_across, x, torch.full((1, 4), 2048.0))


@triton.jit
def chain(decay_a, value_a, decay_b, value_b):
    return decay_a * decay_b, value_a * decay_b + value_b


@triton.jit
def recurrence(x):
    return tl.associative_scan((tl.full(x.shape, 0.5, x.dtype), x), 1, chain)[1]


@triton.jit
def recurrence_backward(x):
    return tl.associative_scan((tl.full(x.shape, 0.5, x.dtype), x), 1, chain, reverse=True)[1]


def test_scan_keeps_the_order_of_its_operands():
    x = randint(0, 9, 2, 4, 16, dtype=torch.float32)
    distance = torch.arange(16)[None, :] - torch.arange(16)[:, None]
    weights = (0.5**distance).triu()
    check(recurrence, x, x @ weights)
    check(recurrence_backward, x, x @ weights.T)


@triton.jit
def larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):  # noqa: SIM108
        result = a * 1.0 + tl.floor(b * 0.0)
    else:
        result = b
    return result


@triton.jit
def extreme(x):
    return tl.reduce(x, 1, larger_magnitude)


def test_combine_function_with_a_branch():
    x = randn(2, 4, 16)
    check(extreme, x, x.gather(2, x.abs().argmax(2, keepdim=True)))
