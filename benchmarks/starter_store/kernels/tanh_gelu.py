"""The tanh approximation of GELU, applied to each element."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _gelu(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    inner = 0.7978845608028654 * (x + 0.044715 * libdevice.pow(x, 3.0))  # the factor is sqrt(2 / pi)
    tl.store(y_ptr + offsets, 0.5 * x * (1 + libdevice.tanh(inner)), mask=mask)


def gelu(x):
    assert x.is_contiguous()
    y = torch.empty_like(x)
    BLOCK = 1024
    _gelu[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK=BLOCK, num_warps=4)
    return y


target = gelu
cases = [dict(tokens=256, hidden=16384), dict(tokens=4096, hidden=3072), dict(tokens=8192, hidden=16384)]


def inputs(tokens, hidden):
    return (torch.randn(tokens, hidden, dtype=torch.float16),)
