"""skip_work: Start the loop at the first key block inside the window and end it at the diagonal. The blocks outside
that band are wholly masked, so loading and multiplying them adds nothing to the result.
"""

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
    first_key = tl.maximum(first_row - window + 1, 0) // BLOCK_N * BLOCK_N
    for start in range(first_key, tl.minimum(first_row + BLOCK_M, seq), BLOCK_N):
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
