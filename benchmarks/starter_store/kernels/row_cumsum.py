"""Cumulative sums along long rows, as for turning sampling weights into a distribution function."""

import torch
import triton
import triton.language as tl


@triton.jit
def _cumsum(x_ptr, y_ptr, length, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * length
    y_ptr += row * length

    carry = 0.0
    for start in range(0, length, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < length, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, carry + tl.cumsum(x, axis=0), mask=cols < length)
        carry += tl.sum(x, axis=0)


def row_cumsum(x):
    assert x.is_contiguous()
    rows, length = x.shape
    y = torch.empty_like(x)
    _cumsum[(rows,)](x, y, length, BLOCK=2048, num_warps=8)
    return y


target = row_cumsum
cases = [dict(rows=2, length=1048576), dict(rows=16, length=262144), dict(rows=512, length=50304)]


def inputs(rows, length):
    return (torch.rand(rows, length),)
