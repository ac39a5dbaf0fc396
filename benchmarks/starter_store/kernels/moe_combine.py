"""Sums each token's expert outputs, which are stored in expert order, with the router's weights."""

import torch
import triton
import triton.language as tl


@triton.jit
def _combine(y_ptr, slots_ptr, weights_ptr, out_ptr, hidden, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    choice = tl.program_id(0).to(tl.int64)
    token = choice // TOP_K
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots_ptr + choice).to(tl.int64)
    y = tl.load(y_ptr + slot * hidden + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    tl.atomic_add(out_ptr + token * hidden + cols, y * tl.load(weights_ptr + choice), mask=cols < hidden, sem="relaxed")


def moe_combine(expert_out, slots, weights):
    assert expert_out.is_contiguous() and slots.is_contiguous() and weights.is_contiguous()
    tokens, top_k = slots.shape
    hidden = expert_out.shape[1]
    out = torch.zeros((tokens, hidden), dtype=torch.float32, device=expert_out.device)
    BLOCK = 1024
    grid = (tokens * top_k, triton.cdiv(hidden, BLOCK))
    _combine[grid](expert_out, slots, weights, out, hidden, TOP_K=top_k, BLOCK=BLOCK, num_warps=4)
    return out


target = moe_combine
cases = [
    dict(tokens=256, top_k=8, hidden=7168),
    dict(tokens=4096, top_k=2, hidden=4096),
    dict(tokens=8192, top_k=6, hidden=2048),
]


def inputs(tokens, top_k, hidden):
    expert_out = torch.randn(tokens * top_k, hidden, dtype=torch.bfloat16)
    slots = torch.randperm(tokens * top_k, dtype=torch.int32).view(tokens, top_k)
    return expert_out, slots, torch.rand(tokens, top_k)
