"""split_reduction: Share the long inner dimension among several programs for each output tile, and add their float32
partial products in a second kernel. Each program's serial loop gets shorter, and more weights are in flight at once.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _dequant_matmul(
    x_ptr, w_ptr, scales_ptr, parts_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    split = tl.program_id(2)
    for start in range(split * BLOCK_K, K, SPLITS * BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        w_mask = (cols[None, :] < N) & (ks[:, None] < K)
        w = tl.load(w_ptr + cols[None, :] * K + ks[:, None], mask=w_mask, other=0)
        scales = tl.load(scales_ptr + (ks[:, None] // 128) * N + cols[None, :], mask=w_mask, other=0.0)
        acc = tl.dot(x, (w.to(tl.float32) * scales).to(x.dtype), acc)
    parts_ptr += split.to(tl.int64) * M * N
    tl.store(parts_ptr + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


@triton.jit
def _sum_splits(parts_ptr, out_ptr, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, SPLITS).to(tl.int64)
    parts = tl.load(parts_ptr + splits[:, None] * size + offsets[None, :], mask=offsets[None, :] < size, other=0.0)
    tl.store(out_ptr + offsets, tl.sum(parts, axis=0), mask=offsets < size)


def int8_dequant_matmul(x, weight, scales):
    assert x.is_contiguous() and weight.is_contiguous() and scales.is_contiguous()
    tokens, hidden = x.shape
    width = weight.shape[0]
    out = torch.empty((tokens, width), dtype=x.dtype, device=x.device)
    BLOCK_M = 32
    BLOCK_N = 64
    SPLITS = 4
    parts = torch.empty((SPLITS, tokens, width), dtype=torch.float32, device=x.device)
    _dequant_matmul[(triton.cdiv(tokens, BLOCK_M), triton.cdiv(width, BLOCK_N), SPLITS)](
        x, weight, scales, parts, tokens, width, hidden,
        BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=64, SPLITS=SPLITS, num_warps=4, num_stages=3,
    )  # fmt: skip
    BLOCK = 1024
    size = tokens * width
    _sum_splits[(triton.cdiv(size, BLOCK),)](parts, out, size, SPLITS=SPLITS, BLOCK=BLOCK, num_warps=4)
    return out
