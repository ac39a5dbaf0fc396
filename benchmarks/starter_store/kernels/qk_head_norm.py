"""RMS-normalises each attention head of the queries or keys."""

import torch
import triton
import triton.language as tl


@triton.jit
def _head_norm(x_ptr, w_ptr, y_ptr, dim, eps, BLOCK: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < dim
    x = tl.load(x_ptr + head * dim + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + cols, mask=cols < dim, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=0) / dim + eps)
    tl.store(y_ptr + head * dim + cols, x * rstd * w, mask=mask)


def head_norm(x, weight, eps=1e-6):
    assert x.is_contiguous() and weight.is_contiguous()
    tokens, heads, dim = x.shape
    y = torch.empty_like(x)
    _head_norm[(tokens * heads,)](x, weight, y, dim, eps, BLOCK=triton.next_power_of_2(dim), num_warps=1)
    return y


target = head_norm
cases = [
    dict(tokens=256, heads=64, dim=128),
    dict(tokens=8192, heads=32, dim=128),
    dict(tokens=16384, heads=24, dim=64),
]


def inputs(tokens, heads, dim):
    return torch.randn(tokens, heads, dim, dtype=torch.bfloat16), torch.randn(dim, dtype=torch.bfloat16)
