"""Projects a few tokens down to the rank of a LoRA adapter, and scales the result."""

import torch
import triton
import triton.language as tl


@triton.jit
def _lora_shrink(
    x_ptr, a_ptr, out_ptr, scale, M, R, K,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        a = tl.load(a_ptr + cols[None, :] * K + ks[:, None], mask=(cols[None, :] < R) & (ks[:, None] < K), other=0.0)
        acc = tl.dot(x, a, acc)
    tl.store(out_ptr + rows[:, None] * R + cols[None, :], acc * scale, mask=(rows[:, None] < M) & (cols[None, :] < R))


def lora_shrink(x, lora_a, scale):
    assert x.is_contiguous() and lora_a.is_contiguous()
    tokens, hidden = x.shape
    rank = lora_a.shape[0]
    out = torch.empty((tokens, rank), dtype=x.dtype, device=x.device)
    BLOCK_M = 16
    BLOCK_R = 16
    _lora_shrink[(triton.cdiv(tokens, BLOCK_M), triton.cdiv(rank, BLOCK_R))](
        x, lora_a, out, scale, tokens, rank, hidden,
        BLOCK_M=BLOCK_M, BLOCK_R=BLOCK_R, BLOCK_K=128, num_warps=2, num_stages=3,
    )  # fmt: skip
    return out


target = lora_shrink
cases = [
    dict(tokens=8, rank=16, hidden=28672),
    dict(tokens=64, rank=64, hidden=14336),
    dict(tokens=2048, rank=32, hidden=4096),
]


def inputs(tokens, rank, hidden):
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
    return x, torch.randn(rank, hidden, dtype=torch.bfloat16) * 0.02, 0.5
