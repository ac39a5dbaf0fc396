"""skip_work: Return at once from a program whose rows all lie past the end of its sequence. The grid is sized for
the longest sequence, so in a ragged batch many programs would run the whole loop and store nothing.
"""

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
    if first_row >= length:
        return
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
