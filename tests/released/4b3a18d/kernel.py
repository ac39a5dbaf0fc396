import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < size)
    tl.store(out_ptr + at, x * 3, mask=at < size)


def scale(x):
    out = torch.empty_like(x)
    BLOCK = 32
    scale_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), BLOCK=BLOCK)
    return out


target = scale
cases = [dict(size=1 << 20)]


def inputs(size):
    return (torch.randn(size),)
