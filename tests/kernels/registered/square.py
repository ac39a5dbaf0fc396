"""An operator whose backward pass is another operator."""

import torch
import triton
import triton.language as tl


@triton.jit
def product_kernel(x, y, out, scale, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * tl.load(y + i, mask=i < n) * scale, mask=i < n)


@torch.library.custom_op("demo::square", mutates_args=(), device_types="cuda")
def square(x: torch.Tensor) -> torch.Tensor:
    """Each element times itself."""
    x = x.contiguous()
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    product_kernel[(triton.cdiv(x.numel(), 1024),)](x, x, out, 1.0, x.numel(), BLOCK=1024)
    return out


@square.register_fake
def _(x):
    return x.new_empty(x.shape)


@torch.library.custom_op("demo::square_backward", mutates_args=())
def square_backward(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    product_kernel[(triton.cdiv(x.numel(), 32),)](x.contiguous(), grad.contiguous(), out, 2.0, x.numel(), BLOCK=32)
    return out


@torch.library.register_fake("demo::square_backward")
def _(x, grad):
    return x.new_empty(x.shape)


def setup_context(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def backward(ctx, grad):
    return torch.ops.demo.square_backward(*ctx.saved_tensors, grad)


square.register_autograd(backward, setup_context=setup_context)

target = square
cases = [dict(n=1 << 24)]


def inputs(n):
    return (torch.randn(n, requires_grad=True),)
