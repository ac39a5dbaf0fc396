"""Gradient of an RMS norm's weight: a sum over all the rows of a batch."""

import torch
import triton
import triton.language as tl


@triton.jit
def _weight_grad(dy_ptr, x_ptr, rstd_ptr, dw_ptr, rows, hidden, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, rows, BLOCK_M):
        row = start + tl.arange(0, BLOCK_M).to(tl.int64)
        offsets = row[:, None] * hidden + cols[None, :]
        mask = (row[:, None] < rows) & (cols[None, :] < hidden)
        dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row, mask=row < rows, other=0.0)
        sums += dy * x * rstd[:, None]
    tl.store(dw_ptr + cols, tl.sum(sums, axis=0), mask=cols < hidden)


def norm_weight_grad(dy, x, rstd):
    assert dy.is_contiguous() and x.is_contiguous() and rstd.is_contiguous()
    rows, hidden = x.shape
    dw = torch.empty(hidden, dtype=x.dtype, device=x.device)
    BLOCK_N = 128
    grid = (triton.cdiv(hidden, BLOCK_N),)
    _weight_grad[grid](dy, x, rstd, dw, rows, hidden, BLOCK_M=32, BLOCK_N=BLOCK_N, num_warps=4)
    return dw


target = norm_weight_grad
cases = [dict(rows=65536, hidden=768), dict(rows=16384, hidden=4096), dict(rows=2048, hidden=12288)]


def inputs(rows, hidden):
    dy, x = torch.randn(rows, hidden, dtype=torch.bfloat16), torch.randn(rows, hidden, dtype=torch.bfloat16)
    return dy, x, torch.rand(rows) + 0.5
