"""Grouped-query attention of one new token per sequence over a contiguous KV cache."""

import torch
import triton
import triton.language as tl


@triton.jit
def _grouped_decode(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, context,
    GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    kv_head = head // GROUP
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + head * DIM + dims).to(tl.float32)

    peak = float("-inf")
    total = 0.0
    acc = tl.zeros([DIM], tl.float32)
    for start in range(0, context, BLOCK_N):
        pos = start + tl.arange(0, BLOCK_N)
        live = pos < context
        offsets = (kv_head * context + pos)[:, None] * DIM + dims[None, :]
        k = tl.load(k_ptr + offsets, mask=live[:, None], other=0.0)
        v = tl.load(v_ptr + offsets, mask=live[:, None], other=0.0)
        scores = tl.where(live, tl.sum(k * q[None, :], axis=1) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        p = tl.exp(scores - new_peak)
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=0)
        acc = acc * rescale + tl.sum(p.to(v.dtype)[:, None] * v, axis=0, dtype=tl.float32)
        peak = new_peak
    tl.store(out_ptr + head * DIM + dims, acc / total)


def grouped_decode_attention(q, k_cache, v_cache):
    assert q.is_contiguous() and k_cache.is_contiguous() and v_cache.is_contiguous()
    batch, heads, dim = q.shape
    _, kv_heads, context, _ = k_cache.shape
    group = heads // kv_heads
    out = torch.empty_like(q)
    _grouped_decode[(batch * heads,)](
        q, k_cache, v_cache, out, dim**-0.5, context,
        GROUP=group, DIM=dim, BLOCK_N=64, num_warps=4,
    )  # fmt: skip
    return out


target = grouped_decode_attention
cases = [
    dict(batch=16, kv_heads=8, group=8, context=4096),
    dict(batch=64, kv_heads=8, group=4, context=1024),
    dict(batch=128, kv_heads=2, group=16, context=2048),
]


def inputs(batch, kv_heads, group, context):
    q = torch.randn(batch, kv_heads * group, 128, dtype=torch.float16)
    k_cache, v_cache = (torch.randn(batch, kv_heads, context, 128, dtype=torch.float16) for _ in range(2))
    return q, k_cache, v_cache
