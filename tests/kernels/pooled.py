"""Sums over a sequence. When its loop is pipelined, shared memory grows with the dtype and with `dim`."""

import torch
import triton
import triton.language as tl


@triton.jit
def pool_kernel(x_ptr, out_ptr, length, DIM: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    total = tl.zeros([BLOCK, DIM], tl.float32)
    for start in tl.range(0, length, BLOCK, num_stages=1):
        at = start + tl.arange(0, BLOCK)[:, None]
        total += tl.load(x_ptr + (row * length + at) * DIM + dims[None, :], mask=at < length, other=0.0)
    tl.store(out_ptr + row * DIM + dims, tl.sum(total, axis=0))


def pooled(x):
    rows, length, dim = x.shape
    out = torch.empty((rows, dim), dtype=torch.float32, device=x.device)
    pool_kernel[(rows,)](x.contiguous(), out, length, DIM=dim, BLOCK=16)
    return out


target = pooled
cases = [dict(rows=256, length=4096, dim=64)]
checks = [dict(rows=2, length=8, dim=128)]


def inputs(rows, length, dim):
    return (torch.randn(rows, length, dim),)
