"""Attention of one new token per sequence over a paged KV cache."""

import torch
import triton
import triton.language as tl


@triton.jit
def _paged_decode(
    q_ptr, k_ptr, v_ptr, table_ptr, lens_ptr, out_ptr, scale, heads, max_pages,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    seq, head = row // heads, row % heads
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + row * DIM + dims).to(tl.float32) * scale
    length = tl.load(lens_ptr + seq)

    peak = float("-inf")
    total = 0.0
    acc = tl.zeros([DIM], tl.float32)
    for start in range(0, length, BLOCK_N):
        pos = start + tl.arange(0, BLOCK_N)
        live = pos < length
        page = tl.load(table_ptr + seq * max_pages + pos // PAGE, mask=live, other=0).to(tl.int64)
        offsets = ((page * PAGE + pos % PAGE) * heads + head)[:, None] * DIM + dims[None, :]
        k = tl.load(k_ptr + offsets, mask=live[:, None], other=0.0).to(tl.float32)
        v = tl.load(v_ptr + offsets, mask=live[:, None], other=0.0).to(tl.float32)
        scores = tl.where(live, tl.sum(k * q[None, :], axis=1), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        p = tl.exp(scores - new_peak)
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=0)
        acc = acc * rescale + tl.sum(p[:, None] * v, axis=0)
        peak = new_peak
    tl.store(out_ptr + row * DIM + dims, acc / total)


def paged_decode_attention(q, k_cache, v_cache, block_table, seq_lens):
    assert all(t.is_contiguous() for t in (q, k_cache, v_cache, block_table, seq_lens))
    seqs, heads, dim = q.shape
    out = torch.empty_like(q)
    _paged_decode[(seqs * heads,)](
        q, k_cache, v_cache, block_table, seq_lens, out, dim**-0.5, heads, block_table.shape[1],
        PAGE=k_cache.shape[1], DIM=dim, BLOCK_N=64, num_warps=4,
    )  # fmt: skip
    return out


target = paged_decode_attention
cases = [
    dict(seqs=1, heads=8, context=32768),
    dict(seqs=4, heads=16, context=8192),
    dict(seqs=64, heads=32, context=1024),
]


def inputs(seqs, heads, context):
    pages = triton.cdiv(context, 16)
    q = torch.randn(seqs, heads, 128, dtype=torch.float16)
    k_cache, v_cache = (torch.randn(seqs * pages, 16, heads, 128, dtype=torch.float16) for _ in range(2))
    block_table = torch.randperm(seqs * pages, dtype=torch.int32).view(seqs, pages)
    seq_lens = context - torch.arange(seqs, dtype=torch.int32) * context // (2 * max(seqs, 1))
    return q, k_cache, v_cache, block_table, seq_lens
