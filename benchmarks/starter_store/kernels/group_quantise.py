"""Quantises activations to int8, with one scale for each group of 128 channels."""

import torch
import triton
import triton.language as tl


@triton.jit
def _group_quantise(x_ptr, q_ptr, scale_ptr, hidden, groups, GROUP: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    cols = group * GROUP + tl.arange(0, GROUP)
    mask = cols < hidden
    x = tl.load(x_ptr + token * hidden + cols, mask=mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), axis=0), 1e-10) / 127
    tl.store(q_ptr + token * hidden + cols, tl.floor(x / scale + 0.5).to(tl.int8), mask=mask)
    tl.store(scale_ptr + token * groups + group, scale)


def group_quantise(x, group_size=128):
    assert x.is_contiguous()
    tokens, hidden = x.shape
    groups = triton.cdiv(hidden, group_size)
    q = torch.empty((tokens, hidden), dtype=torch.int8, device=x.device)
    scales = torch.empty((tokens, groups), dtype=torch.float32, device=x.device)
    _group_quantise[(tokens, groups)](x, q, scales, hidden, groups, GROUP=group_size, num_warps=1)
    return q, scales


target = group_quantise
cases = [dict(tokens=256, hidden=7168), dict(tokens=4096, hidden=7168), dict(tokens=32768, hidden=2048)]


def inputs(tokens, hidden):
    return (torch.randn(tokens, hidden, dtype=torch.bfloat16),)
