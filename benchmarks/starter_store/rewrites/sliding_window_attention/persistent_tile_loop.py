"""persistent: Launch a fixed number of programs that each loop over many query tiles. This pays the cost of starting
a program once, and not for every tile.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _window_attention(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, seq, window, tiles,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row_blocks = tl.cdiv(seq, BLOCK_M)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        first_row = tile % row_blocks * BLOCK_M
        base = tl.cast(tile // row_blocks, tl.int64) * seq * DIM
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
    PROGRAMS = 324
    tiles = triton.cdiv(seq, BLOCK_M) * batch * heads
    _window_attention[(min(tiles, PROGRAMS),)](
        q, k, v, out, dim**-0.5, seq, window, tiles,
        DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=64, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out
