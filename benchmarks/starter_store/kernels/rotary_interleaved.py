"""Rotary position embedding that rotates each pair of adjacent channels."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rotary(x_ptr, cos_ptr, sin_ptr, y_ptr, heads, pairs, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    pair = tl.arange(0, BLOCK)
    cos = tl.load(cos_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)
    sin = tl.load(sin_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)

    offsets = (token * heads + head) * pairs * 2 + pair * 2
    mask = pair < pairs
    even = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    odd = tl.load(x_ptr + offsets + 1, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + offsets, even * cos - odd * sin, mask=mask)
    tl.store(y_ptr + offsets + 1, even * sin + odd * cos, mask=mask)


def rotary(x, cos, sin):
    assert x.is_contiguous() and cos.is_contiguous() and sin.is_contiguous()
    tokens, heads, dim = x.shape
    pairs = cos.shape[1]
    assert dim == 2 * pairs
    y = torch.empty_like(x)
    _rotary[(tokens, heads)](x, cos, sin, y, heads, pairs, BLOCK=triton.next_power_of_2(pairs), num_warps=1)
    return y


target = rotary
cases = [
    dict(tokens=512, heads=32, pairs=64),
    dict(tokens=8192, heads=8, pairs=256),
    dict(tokens=16384, heads=24, pairs=32),
]


def inputs(tokens, heads, pairs):
    angles = torch.arange(tokens)[:, None] * 10000.0 ** (-torch.arange(pairs) / pairs)
    return torch.randn(tokens, heads, 2 * pairs, dtype=torch.bfloat16), angles.cos(), angles.sin()
