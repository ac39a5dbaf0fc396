"""Sums the squares of each row, in one block that the timed row fills by little more than half."""

import torch
import triton
import triton.language as tl


@triton.jit
def squares_kernel(x_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + at, mask=at < cols, other=0.0)
    tl.store(out_ptr + row, tl.sum(x * x))


def whole_row(x):
    rows, cols = x.shape
    out = x.new_empty(rows)
    squares_kernel[(rows,)](x.contiguous(), out, rows, cols, BLOCK=triton.next_power_of_2(cols), num_warps=32)
    return out


target = whole_row
cases = [dict(rows=8192, cols=36_000)]


def inputs(rows, cols):
    return (torch.randn(rows, cols),)
