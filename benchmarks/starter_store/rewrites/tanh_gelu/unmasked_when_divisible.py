"""mask_elision: Tell the kernel at compile time when the size is a multiple of the block, and drop the mask in that
case. The loads and stores then need no comparison or predicate."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _gelu(x_ptr, y_ptr, count, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.full([BLOCK], True, tl.int1) if EVEN else offsets < count
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    inner = 0.7978845608028654 * (x + 0.044715 * libdevice.pow(x, 3.0))  # the factor is sqrt(2 / pi)
    tl.store(y_ptr + offsets, 0.5 * x * (1 + libdevice.tanh(inner)), mask=mask)


def gelu(x):
    assert x.is_contiguous()
    y = torch.empty_like(x)
    BLOCK = 1024
    _gelu[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), EVEN=x.numel() % BLOCK == 0, BLOCK=BLOCK, num_warps=4)
    return y
