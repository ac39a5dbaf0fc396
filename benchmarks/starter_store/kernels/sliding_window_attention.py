"""Causal prefill attention in which each token sees only a window of the latest keys."""

import torch
import triton
import triton.language as tl


@triton.jit
def _window_attention(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, seq, window,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_M
    base = tl.program_id(1).to(tl.int64) * seq * DIM
    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, DIM)
    q_offsets = base + rows[:, None] * DIM + dims[None, :]
    q = tl.load(q_ptr + q_offsets, mask=rows[:, None] < seq, other=0.0)

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, as a row may see no key of a block
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, seq, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        kv_offsets = base + cols[:, None] * DIM + dims[None, :]
        k = tl.load(k_ptr + kv_offsets, mask=cols[:, None] < seq, other=0.0)
        v = tl.load(v_ptr + kv_offsets, mask=cols[:, None] < seq, other=0.0)
        age = rows[:, None] - cols[None, :]
        scores = tl.where((age >= 0) & (age < window), tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        p = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=1)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        peak = new_peak
    tl.store(out_ptr + q_offsets, acc / total[:, None], mask=rows[:, None] < seq)


def sliding_window_attention(q, k, v, window):
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    batch, heads, seq, dim = q.shape
    out = torch.empty_like(q)
    BLOCK_M = 64
    _window_attention[(triton.cdiv(seq, BLOCK_M), batch * heads)](
        q, k, v, out, dim**-0.5, seq, window,
        DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=64, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


target = sliding_window_attention
cases = [
    dict(batch=1, heads=32, seq=8192, window=1024),
    dict(batch=4, heads=16, seq=2048, window=128),
    dict(batch=16, heads=16, seq=512, window=512),
]


def inputs(batch, heads, seq, window):
    q, k, v = (torch.randn(batch, heads, seq, 64, dtype=torch.float16) for _ in range(3))
    return q, k, v, window
