"""Routes each token to its two likeliest experts, weighted by a softmax over all experts."""

import torch
import triton
import triton.language as tl


@triton.jit
def _top2_gate(logits_ptr, weights_ptr, ids_ptr, experts, BLOCK_E: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_E)
    logits = tl.load(logits_ptr + token * experts + cols, mask=cols < experts, other=float("-inf")).to(tl.float32)
    best, best_id = tl.max(logits, axis=0, return_indices=True)
    others = tl.where(cols == best_id, float("-inf"), logits)
    second, second_id = tl.max(others, axis=0, return_indices=True)
    total = tl.sum(tl.exp(logits - best), axis=0)
    tl.store(weights_ptr + token * 2, 1 / total)
    tl.store(weights_ptr + token * 2 + 1, tl.exp(second - best) / total)
    tl.store(ids_ptr + token * 2, best_id)
    tl.store(ids_ptr + token * 2 + 1, second_id)


def moe_topk_gate(logits):
    assert logits.is_contiguous()
    tokens, experts = logits.shape
    weights = torch.empty((tokens, 2), dtype=torch.float32, device=logits.device)
    ids = torch.empty((tokens, 2), dtype=torch.int32, device=logits.device)
    _top2_gate[(tokens,)](logits, weights, ids, experts, BLOCK_E=triton.next_power_of_2(experts), num_warps=1)
    return weights, ids


target = moe_topk_gate
cases = [dict(tokens=131072, experts=8), dict(tokens=65536, experts=16), dict(tokens=16384, experts=64)]


def inputs(tokens, experts):
    return (torch.randn(tokens, experts),)
