"""Multiplies each expert's tokens, padded to one capacity, by that expert's weights."""

import torch
import triton
import triton.language as tl


@triton.jit
def _expert_matmul(
    x_ptr, w_ptr, out_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        w = tl.load(w_ptr + cols[None, :] * K + ks[:, None], mask=(cols[None, :] < N) & (ks[:, None] < K), other=0.0)
        acc = tl.dot(x, w, acc)
    tl.store(out_ptr + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


def moe_grouped_gemm(x, weights):
    assert x.is_contiguous() and weights.is_contiguous()
    experts, capacity, hidden = x.shape
    width = weights.shape[1]
    out = torch.empty((experts, capacity, width), dtype=x.dtype, device=x.device)
    BLOCK_M = 64
    BLOCK_N = 64
    grid = (triton.cdiv(capacity, BLOCK_M), triton.cdiv(width, BLOCK_N))
    for e in range(experts):
        _expert_matmul[grid](
            x[e], weights[e], out[e], capacity, width, hidden,
            BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=64, num_warps=4, num_stages=3,
        )  # fmt: skip
    return out


target = moe_grouped_gemm
cases = [
    dict(capacity=32, hidden=2048, width=1408),
    dict(capacity=128, hidden=2048, width=768),
    dict(capacity=1024, hidden=4096, width=3584),
]


def inputs(capacity, hidden, width):
    x = torch.randn(8, capacity, hidden, dtype=torch.bfloat16)
    return x, torch.randn(8, width, hidden, dtype=torch.bfloat16) * 0.02
