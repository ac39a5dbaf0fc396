"""Bidirectional attention within each sequence of a packed batch, as in a text encoder."""

import torch
import triton
import triton.language as tl


@triton.jit
def _varlen_attention(
    q_ptr, k_ptr, v_ptr, starts_ptr, out_ptr, scale, heads,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_M
    head, seq = tl.program_id(1), tl.program_id(2)
    begin = tl.load(starts_ptr + seq)
    length = tl.load(starts_ptr + seq + 1) - begin
    base = (begin.to(tl.int64) * heads + head) * DIM
    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, DIM)
    q_offsets = base + rows[:, None] * heads * DIM + dims[None, :]
    q = tl.load(q_ptr + q_offsets, mask=rows[:, None] < length, other=0.0)

    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, length, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        kv_offsets = base + cols[:, None] * heads * DIM + dims[None, :]
        k = tl.load(k_ptr + kv_offsets, mask=cols[:, None] < length, other=0.0)
        v = tl.load(v_ptr + kv_offsets, mask=cols[:, None] < length, other=0.0)
        scores = tl.where(cols[None, :] < length, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        p = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=1)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        peak = new_peak
    tl.store(out_ptr + q_offsets, acc / total[:, None], mask=rows[:, None] < length)


def varlen_attention(q, k, v, cu_seqlens, max_len):
    assert all(t.is_contiguous() for t in (q, k, v, cu_seqlens))
    _, heads, dim = q.shape
    out = torch.empty_like(q)
    BLOCK_M = 64
    _varlen_attention[(triton.cdiv(max_len, BLOCK_M), heads, cu_seqlens.numel() - 1)](
        q, k, v, cu_seqlens, out, dim**-0.5, heads,
        DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=64, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


target = varlen_attention
cases = [
    dict(seqs=128, heads=12, max_len=512),
    dict(seqs=32, heads=16, max_len=2048),
    dict(seqs=8, heads=16, max_len=8192),
]


def inputs(seqs, heads, max_len):
    # A few long sequences among many short ones.
    lengths = [max(1, max_len // (1, 5, 3, 8, 4, 6, 2, 7)[i % 8]) for i in range(seqs)]
    cu_seqlens = torch.tensor([sum(lengths[:i]) for i in range(seqs + 1)], dtype=torch.int32)
    q, k, v = (torch.randn(sum(lengths), heads, 64, dtype=torch.float16) for _ in range(3))
    return q, k, v, cu_seqlens, max_len
