"""tensor_cores: Let one program serve all the query heads that share a KV head, padded to the smallest tile that a
dot takes. Keys and values are then loaded once per group, and both multiply-and-sum steps become matrix products on
the tensor cores.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _grouped_decode(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, context,
    GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0).to(tl.int64)
    members = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    head = kv_head * GROUP + members
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + head * DIM + dims, mask=members < GROUP, other=0.0)

    peak = tl.full([BLOCK_H, 1], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_H, 1], tl.float32)
    acc = tl.zeros([BLOCK_H, DIM], tl.float32)
    for start in range(0, context, BLOCK_N):
        pos = start + tl.arange(0, BLOCK_N)
        live = pos < context
        offsets = (kv_head * context + pos)[:, None] * DIM + dims[None, :]
        k = tl.load(k_ptr + offsets, mask=live[:, None], other=0.0)
        v = tl.load(v_ptr + offsets, mask=live[:, None], other=0.0)
        scores = tl.where(live[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
        p = tl.exp(scores - new_peak)
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=1, keep_dims=True)
        acc = acc * rescale + tl.dot(p.to(v.dtype), v)
        peak = new_peak
    tl.store(out_ptr + head * DIM + dims, acc / total, mask=members < GROUP)


def grouped_decode_attention(q, k_cache, v_cache):
    assert q.is_contiguous() and k_cache.is_contiguous() and v_cache.is_contiguous()
    batch, heads, dim = q.shape
    _, kv_heads, context, _ = k_cache.shape
    group = heads // kv_heads
    out = torch.empty_like(q)
    BLOCK_H = 16
    _grouped_decode[(batch * kv_heads, triton.cdiv(group, BLOCK_H))](
        q, k_cache, v_cache, out, dim**-0.5, context,
        GROUP=group, DIM=dim, BLOCK_H=BLOCK_H, BLOCK_N=64, num_warps=4,
    )  # fmt: skip
    return out
