"""Causal averages of v, with a finite mask and positive inputs. Model-written."""

import torch
import triton
import triton.language as tl


@triton.jit
def attend_kernel(q_ptr, k_ptr, v_ptr, out_ptr, length, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dims = tl.arange(0, 16)
    q = tl.load(q_ptr + rows[:, None] * 16 + dims, mask=rows[:, None] < length, other=0.0)
    peak = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + cols * 16 + dims[:, None], mask=cols < length, other=1.0)
        scores = tl.where(rows[:, None] >= cols, tl.dot(q, k), -1e8)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p, 1)
        weighted = weighted * rescale + tl.sum(p * tl.load(v_ptr + cols, mask=cols < length, other=0.0), 1)
        peak = new_peak
    tl.store(out_ptr + rows, weighted / total, mask=rows < length)


def attend(q, k, v):
    out = torch.empty_like(v)
    BLOCK = 64
    attend_kernel[(triton.cdiv(len(q), BLOCK),)](q, k, v, out, len(q), BLOCK=BLOCK)
    return out


target = attend
cases = [dict(length=256)]


def inputs(length):
    return *(torch.rand(length, 16, dtype=torch.float16) + 0.1 for _ in "qk"), torch.rand(length)
