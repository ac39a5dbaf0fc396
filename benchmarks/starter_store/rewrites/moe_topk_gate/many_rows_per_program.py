"""rows_per_program: Handle a block of tokens in each program, as a tile that is reduced along its rows. One short
row leaves most of a warp idle and costs more to schedule than to compute.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _top2_gate(logits_ptr, weights_ptr, ids_ptr, tokens, experts, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    live = token < tokens
    cols = tl.arange(0, BLOCK_E)[None, :]
    mask = live[:, None] & (cols < experts)
    logits = tl.load(logits_ptr + token[:, None] * experts + cols, mask=mask, other=float("-inf")).to(tl.float32)
    best, best_id = tl.max(logits, axis=1, return_indices=True)
    others = tl.where(cols == best_id[:, None], float("-inf"), logits)
    second, second_id = tl.max(others, axis=1, return_indices=True)
    total = tl.sum(tl.exp(logits - best[:, None]), axis=1)
    tl.store(weights_ptr + token * 2, 1 / total, mask=live)
    tl.store(weights_ptr + token * 2 + 1, tl.exp(second - best) / total, mask=live)
    tl.store(ids_ptr + token * 2, best_id, mask=live)
    tl.store(ids_ptr + token * 2 + 1, second_id, mask=live)


def moe_topk_gate(logits):
    assert logits.is_contiguous()
    tokens, experts = logits.shape
    weights = torch.empty((tokens, 2), dtype=torch.float32, device=logits.device)
    ids = torch.empty((tokens, 2), dtype=torch.int32, device=logits.device)
    BLOCK_T = 64
    _top2_gate[(triton.cdiv(tokens, BLOCK_T),)](
        logits, weights, ids, tokens, experts, BLOCK_T=BLOCK_T, BLOCK_E=triton.next_power_of_2(experts), num_warps=4
    )
    return weights, ids
