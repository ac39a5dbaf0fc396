"""rows_per_program: Copy a block of a token's heads in each program. They are adjacent in memory and share one
lookup in the block table, so far fewer programs start and each moves its data in wide accesses.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _paged_gather(
    k_cache_ptr, v_cache_ptr, table_ptr, k_ptr, v_ptr, context, heads, max_pages,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    seq, pos = token // context, token % context
    dims = tl.arange(0, DIM)
    page = tl.load(table_ptr + seq * max_pages + pos // PAGE).to(tl.int64)
    source = ((page * PAGE + pos % PAGE) * heads + head) * DIM + dims
    dest = (token * heads + head) * DIM + dims
    tl.store(k_ptr + dest, tl.load(k_cache_ptr + source, mask=head < heads), mask=head < heads)
    tl.store(v_ptr + dest, tl.load(v_cache_ptr + source, mask=head < heads), mask=head < heads)


def paged_gather(k_cache, v_cache, block_table, context):
    assert k_cache.is_contiguous() and v_cache.is_contiguous() and block_table.is_contiguous()
    _, page, heads, dim = k_cache.shape
    seqs, max_pages = block_table.shape
    k = torch.empty((seqs, context, heads, dim), dtype=k_cache.dtype, device=k_cache.device)
    v = torch.empty_like(k)
    BLOCK_H = 8
    _paged_gather[(seqs * context, triton.cdiv(heads, BLOCK_H))](
        k_cache, v_cache, block_table, k, v, context, heads, max_pages,
        PAGE=page, DIM=dim, BLOCK_H=BLOCK_H, num_warps=1,
    )  # fmt: skip
    return k, v
