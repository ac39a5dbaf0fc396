"""A linear layer with float16 activations and int8 weights that have a scale for each group of 128 inputs."""

import torch
import triton
import triton.language as tl


@triton.jit
def _dequant_matmul(
    x_ptr, w_ptr, scales_ptr, out_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        w_mask = (cols[None, :] < N) & (ks[:, None] < K)
        w = tl.load(w_ptr + cols[None, :] * K + ks[:, None], mask=w_mask, other=0)
        scales = tl.load(scales_ptr + (ks[:, None] // 128) * N + cols[None, :], mask=w_mask, other=0.0)
        acc = tl.dot(x, (w.to(tl.float32) * scales).to(x.dtype), acc)
    tl.store(out_ptr + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


def int8_dequant_matmul(x, weight, scales):
    assert x.is_contiguous() and weight.is_contiguous() and scales.is_contiguous()
    tokens, hidden = x.shape
    width = weight.shape[0]
    out = torch.empty((tokens, width), dtype=x.dtype, device=x.device)
    BLOCK_M = 32
    BLOCK_N = 64
    _dequant_matmul[(triton.cdiv(tokens, BLOCK_M), triton.cdiv(width, BLOCK_N))](
        x, weight, scales, out, tokens, width, hidden,
        BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=64, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out


target = int8_dequant_matmul
cases = [
    dict(tokens=32, hidden=8192, width=57344),
    dict(tokens=128, hidden=4096, width=28672),
    dict(tokens=1024, hidden=4096, width=4096),
]


def inputs(tokens, hidden, width):
    x = torch.randn(tokens, hidden, dtype=torch.float16)
    weight = torch.randint(-127, 128, (width, hidden), dtype=torch.int8)
    return x, weight, (torch.rand(triton.cdiv(hidden, 128), width, dtype=torch.float16) + 0.5) / 1024
