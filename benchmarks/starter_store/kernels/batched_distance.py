"""Cosine distances between all pairs of two sets of unit vectors, for each item of a batch."""

import torch
import triton
import triton.language as tl


@triton.jit
def _cosine_distance(
    x_ptr, y_ptr, out_ptr, M, N, D,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptr += (item * M + rows) * D
    y_ptr += (item * N + cols[:, None]) * D
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, D, BLOCK_D):
        dims = start + tl.arange(0, BLOCK_D)[None, :]
        x = tl.load(x_ptr + dims, mask=(rows < M) & (dims < D), other=0.0)
        y = tl.load(y_ptr + dims, mask=(cols[:, None] < N) & (dims < D), other=0.0)
        acc += tl.sum(x.to(tl.float32)[:, None, :] * y.to(tl.float32)[None, :, :], axis=2)
    tl.store(out_ptr + (item * M + rows) * N + cols[None, :], 1 - acc, mask=(rows < M) & (cols[None, :] < N))


def batched_distance(x, y):
    assert x.is_contiguous() and y.is_contiguous()
    batch, m, dim = x.shape
    n = y.shape[1]
    out = torch.empty((batch, m, n), dtype=torch.float32, device=x.device)
    BLOCK_M = 32
    BLOCK_N = 32
    grid = (triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N), batch)
    _cosine_distance[grid](x, y, out, m, n, dim, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_D=16, num_warps=4)
    return out


target = batched_distance
cases = [
    dict(batch=1, m=1024, n=16384, dim=768),
    dict(batch=8, m=2048, n=2048, dim=256),
    dict(batch=256, m=32, n=192, dim=128),
]


def inputs(batch, m, n, dim):
    x, y = torch.randn(batch, m, dim), torch.randn(batch, n, dim)
    return tuple((t / t.norm(dim=-1, keepdim=True)).half() for t in (x, y))
