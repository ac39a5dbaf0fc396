"""fewer_atomics: Let each program own a piece of the output, gather the few rows that add to it and sum them in
registers. One plain store replaces the atomic adds, and the output no longer needs zeroing.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _combine(y_ptr, slots_ptr, weights_ptr, out_ptr, hidden, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for i in range(TOP_K):
        choice = token * TOP_K + i
        slot = tl.load(slots_ptr + choice).to(tl.int64)
        y = tl.load(y_ptr + slot * hidden + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        acc += y * tl.load(weights_ptr + choice)
    tl.store(out_ptr + token * hidden + cols, acc, mask=cols < hidden)


def moe_combine(expert_out, slots, weights):
    assert expert_out.is_contiguous() and slots.is_contiguous() and weights.is_contiguous()
    tokens, top_k = slots.shape
    hidden = expert_out.shape[1]
    out = torch.empty((tokens, hidden), dtype=torch.float32, device=expert_out.device)
    BLOCK = 1024
    grid = (tokens, triton.cdiv(hidden, BLOCK))
    _combine[grid](expert_out, slots, weights, out, hidden, TOP_K=top_k, BLOCK=BLOCK, num_warps=4)
    return out
