"""split_reduction: Deal the rows of each column block out to many programs, which write float32 partial sums, and add
those in a second small kernel. The number of programs no longer depends on the width alone, so a tall matrix fills
the GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_partials(partial_ptr, dw_ptr, hidden, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr):
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.arange(0, SPLITS).to(tl.int64)
    partial = tl.load(partial_ptr + split[:, None] * hidden + cols[None, :], mask=cols[None, :] < hidden, other=0.0)
    tl.store(dw_ptr + cols, tl.sum(partial, axis=0), mask=cols < hidden)


@triton.jit
def _weight_grad(dy_ptr, x_ptr, rstd_ptr, partial_ptr, rows, hidden, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1).to(tl.int64)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(split * BLOCK_M, rows, tl.num_programs(1) * BLOCK_M):
        row = start + tl.arange(0, BLOCK_M).to(tl.int64)
        offsets = row[:, None] * hidden + cols[None, :]
        mask = (row[:, None] < rows) & (cols[None, :] < hidden)
        dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row, mask=row < rows, other=0.0)
        sums += dy * x * rstd[:, None]
    tl.store(partial_ptr + split * hidden + cols, tl.sum(sums, axis=0), mask=cols < hidden)


def norm_weight_grad(dy, x, rstd):
    assert dy.is_contiguous() and x.is_contiguous() and rstd.is_contiguous()
    rows, hidden = x.shape
    dw = torch.empty(hidden, dtype=x.dtype, device=x.device)
    BLOCK_N = 128
    SPLITS = 32
    partial = torch.empty((SPLITS, hidden), dtype=torch.float32, device=x.device)
    blocks = triton.cdiv(hidden, BLOCK_N)
    _weight_grad[(blocks, SPLITS)](dy, x, rstd, partial, rows, hidden, BLOCK_M=32, BLOCK_N=BLOCK_N, num_warps=4)
    _add_partials[(blocks,)](partial, dw, hidden, SPLITS=SPLITS, BLOCK_N=BLOCK_N, num_warps=4)
    return dw
