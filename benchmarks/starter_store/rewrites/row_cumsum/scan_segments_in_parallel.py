"""split_reduction: Cut each row into segments and total them in a first kernel. Each program of the second kernel
then scans one segment, starting from the sum of the totals before it. The data are read twice, but by the whole GPU
instead of one program for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def _segment_totals(x_ptr, totals_ptr, length, span, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(segment * span, tl.minimum((segment + 1) * span, length), BLOCK):
        cols = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + row * length + cols, mask=cols < length, other=0.0).to(tl.float32)
    tl.store(totals_ptr + row * SPLITS + segment, tl.sum(sums, axis=0))


@triton.jit
def _cumsum(x_ptr, y_ptr, totals_ptr, length, span, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * length
    y_ptr += row * length

    segment = tl.program_id(1)
    earlier = tl.arange(0, SPLITS)
    carry = tl.sum(tl.load(totals_ptr + row * SPLITS + earlier, mask=earlier < segment, other=0.0), axis=0)
    for start in range(segment * span, tl.minimum((segment + 1) * span, length), BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < length, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, carry + tl.cumsum(x, axis=0), mask=cols < length)
        carry += tl.sum(x, axis=0)


def row_cumsum(x):
    assert x.is_contiguous()
    rows, length = x.shape
    y = torch.empty_like(x)
    BLOCK = 2048
    SPLITS = 64
    span = triton.cdiv(length, SPLITS * BLOCK) * BLOCK
    totals = torch.empty((rows, SPLITS), dtype=torch.float32, device=x.device)
    grid = (rows, triton.cdiv(length, max(span, 1)))
    _segment_totals[grid](x, totals, length, span, SPLITS=SPLITS, BLOCK=BLOCK, num_warps=8)
    _cumsum[grid](x, y, totals, length, span, SPLITS=SPLITS, BLOCK=BLOCK, num_warps=8)
    return y
