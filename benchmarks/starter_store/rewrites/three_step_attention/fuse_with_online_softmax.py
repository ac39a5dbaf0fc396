"""fusion: Compute the scores, the softmax and the weighted sum in one kernel, which keeps a running maximum and sum
for each row and rescales its accumulator as they change. The square matrices of scores and probabilities never go to
memory.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _mix(q_ptr, k_ptr, v_ptr, out_ptr, scale, seq, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    first = tl.program_id(1).to(tl.int64) * seq
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    q = tl.load(q_ptr + (first + rows) * DIM + dims, mask=rows < seq, other=0.0)
    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, in case a whole block of scores is -inf
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, seq, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        k = tl.load(k_ptr + (first + cols[:, None]) * DIM + dims, mask=cols[:, None] < seq, other=0.0)
        v = tl.load(v_ptr + (first + cols[:, None]) * DIM + dims, mask=cols[:, None] < seq, other=0.0)
        scores = tl.where(cols[None, :] < seq, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        p = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, axis=1)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        peak = new_peak
    tl.store(out_ptr + (first + rows) * DIM + dims, acc / total[:, None], mask=rows < seq)


def three_step_attention(q, k, v):
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    batch, heads, seq, dim = q.shape
    out = torch.empty_like(q)
    BLOCK_M = 64
    BLOCK_N = 64
    grid = (triton.cdiv(seq, BLOCK_M), batch * heads)
    _mix[grid](q, k, v, out, dim**-0.5, seq, DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, num_warps=4)
    return out
