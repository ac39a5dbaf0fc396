"""Copies each sequence's keys and values out of a paged cache into dense tensors."""

import torch
import triton
import triton.language as tl


@triton.jit
def _paged_gather(
    k_cache_ptr, v_cache_ptr, table_ptr, k_ptr, v_ptr, context, heads, max_pages,
    PAGE: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    seq, pos = token // context, token % context
    dims = tl.arange(0, DIM)
    page = tl.load(table_ptr + seq * max_pages + pos // PAGE).to(tl.int64)
    source = ((page * PAGE + pos % PAGE) * heads + head) * DIM + dims
    dest = (token * heads + head) * DIM + dims
    tl.store(k_ptr + dest, tl.load(k_cache_ptr + source))
    tl.store(v_ptr + dest, tl.load(v_cache_ptr + source))


def paged_gather(k_cache, v_cache, block_table, context):
    assert k_cache.is_contiguous() and v_cache.is_contiguous() and block_table.is_contiguous()
    _, page, heads, dim = k_cache.shape
    seqs, max_pages = block_table.shape
    k = torch.empty((seqs, context, heads, dim), dtype=k_cache.dtype, device=k_cache.device)
    v = torch.empty_like(k)
    _paged_gather[(seqs * context, heads)](
        k_cache, v_cache, block_table, k, v, context, heads, max_pages,
        PAGE=page, DIM=dim, num_warps=1,
    )  # fmt: skip
    return k, v


target = paged_gather
cases = [
    dict(seqs=1, context=32768, heads=8),
    dict(seqs=8, context=2048, heads=32),
    dict(seqs=32, context=512, heads=4),
]


def inputs(seqs, context, heads):
    pages = triton.cdiv(context, 16)
    k_cache, v_cache = (torch.randn(seqs * pages, 16, heads, 64, dtype=torch.bfloat16) for _ in range(2))
    return k_cache, v_cache, torch.randperm(seqs * pages, dtype=torch.int32).view(seqs, pages), context
