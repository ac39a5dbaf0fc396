"""split_reduction: Give each program one slice of the context, and merge the slices' maxima, sums and weighted
values in a small second kernel. With few sequences and heads, this puts the idle SMs to work on reading the cache.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _paged_decode(
    q_ptr, k_ptr, v_ptr, table_ptr, lens_ptr, accs_ptr, peaks_ptr, totals_ptr, scale, heads, max_pages,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    seq, head = row // heads, row % heads
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + row * DIM + dims).to(tl.float32) * scale
    length = tl.load(lens_ptr + seq)
    split = tl.program_id(1)
    span = tl.cdiv(length, SPLITS * BLOCK_N) * BLOCK_N

    peak = float("-inf")
    total = 0.0
    acc = tl.zeros([DIM], tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), BLOCK_N):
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
    part = row * SPLITS + split
    tl.store(accs_ptr + part * DIM + dims, acc)
    tl.store(peaks_ptr + part, peak)
    tl.store(totals_ptr + part, total)


@triton.jit
def _merge_splits(accs_ptr, peaks_ptr, totals_ptr, out_ptr, DIM: tl.constexpr, SPLITS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, DIM)
    parts = row * SPLITS + tl.arange(0, SPLITS)
    peaks = tl.load(peaks_ptr + parts)
    weights = tl.exp(peaks - tl.max(peaks, axis=0))  # zero for an empty slice, whose peak is -inf
    total = tl.sum(weights * tl.load(totals_ptr + parts), axis=0)
    acc = tl.sum(weights[:, None] * tl.load(accs_ptr + parts[:, None] * DIM + dims[None, :]), axis=0)
    tl.store(out_ptr + row * DIM + dims, acc / total)


def paged_decode_attention(q, k_cache, v_cache, block_table, seq_lens):
    assert all(t.is_contiguous() for t in (q, k_cache, v_cache, block_table, seq_lens))
    seqs, heads, dim = q.shape
    out = torch.empty_like(q)
    SPLITS = 16
    accs = torch.empty((seqs * heads, SPLITS, dim), dtype=torch.float32, device=q.device)
    peaks = torch.empty((seqs * heads, SPLITS), dtype=torch.float32, device=q.device)
    totals = torch.empty_like(peaks)
    _paged_decode[(seqs * heads, SPLITS)](
        q, k_cache, v_cache, block_table, seq_lens, accs, peaks, totals, dim**-0.5, heads, block_table.shape[1],
        PAGE=k_cache.shape[1], DIM=dim, BLOCK_N=64, SPLITS=SPLITS, num_warps=4,
    )  # fmt: skip
    _merge_splits[(seqs * heads,)](accs, peaks, totals, out, DIM=dim, SPLITS=SPLITS, num_warps=4)
    return out
