"""split_reduction: Share the long inner dimension among several programs for each output tile, and add their float32
partial products in a second kernel. The output has too few tiles to occupy the GPU, so this shortens the serial loop
at little cost.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _lora_shrink(
    x_ptr, a_ptr, parts_ptr, M, R, K,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    split = tl.program_id(2)
    for start in range(split * BLOCK_K, K, SPLITS * BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        a = tl.load(a_ptr + cols[None, :] * K + ks[:, None], mask=(cols[None, :] < R) & (ks[:, None] < K), other=0.0)
        acc = tl.dot(x, a, acc)
    parts_ptr += split.to(tl.int64) * M * R
    tl.store(parts_ptr + rows[:, None] * R + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < R))


@triton.jit
def _sum_splits(parts_ptr, out_ptr, scale, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, SPLITS).to(tl.int64)
    parts = tl.load(parts_ptr + splits[:, None] * size + offsets[None, :], mask=offsets[None, :] < size, other=0.0)
    tl.store(out_ptr + offsets, tl.sum(parts, axis=0) * scale, mask=offsets < size)


def lora_shrink(x, lora_a, scale):
    assert x.is_contiguous() and lora_a.is_contiguous()
    tokens, hidden = x.shape
    rank = lora_a.shape[0]
    out = torch.empty((tokens, rank), dtype=x.dtype, device=x.device)
    BLOCK_M = 16
    BLOCK_R = 16
    SPLITS = 16
    parts = torch.empty((SPLITS, tokens, rank), dtype=torch.float32, device=x.device)
    _lora_shrink[(triton.cdiv(tokens, BLOCK_M), triton.cdiv(rank, BLOCK_R), SPLITS)](
        x, lora_a, parts, tokens, rank, hidden,
        BLOCK_M=BLOCK_M, BLOCK_R=BLOCK_R, BLOCK_K=128, SPLITS=SPLITS, num_warps=2, num_stages=3,
    )  # fmt: skip
    BLOCK = 128
    size = tokens * rank
    _sum_splits[(triton.cdiv(size, BLOCK),)](parts, out, scale, size, SPLITS=SPLITS, BLOCK=BLOCK, num_warps=4)
    return out
