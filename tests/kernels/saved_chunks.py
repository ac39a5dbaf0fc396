"""The backward pass reads a buffer that the forward pass fills with one entry for each chunk."""

import torch
import triton
import triton.language as tl


@triton.jit
def square_kernel(x, out, peaks, n, CHUNK: tl.constexpr):
    chunk = tl.program_id(0).to(tl.int64)
    at = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(x + at, mask=at < n, other=0.0)
    tl.store(out + at, values * values, mask=at < n)
    tl.store(peaks + chunk, tl.maximum(tl.max(tl.abs(values)), 1e-3))


@triton.jit
def gradient_kernel(x, given, out, peaks, n, CHUNK: tl.constexpr):
    chunk = tl.program_id(0).to(tl.int64)
    at = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(x + at, mask=at < n, other=0.0)
    own = tl.maximum(tl.max(tl.abs(values)), 1e-3)
    gradient = 2 * values / own * tl.load(peaks + chunk) * tl.load(given + at, mask=at < n)
    tl.store(out + at, gradient, mask=at < n)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x, chunk = x.contiguous(), 256
        count = triton.cdiv(len(x), chunk)
        out, peaks = torch.empty_like(x), x.new_empty(count)
        square_kernel[(count,)](x, out, peaks, len(x), CHUNK=chunk)
        ctx.save_for_backward(x, peaks)
        return out

    @staticmethod
    def backward(ctx, given):
        (x, peaks), chunk = ctx.saved_tensors, 256
        out = torch.empty_like(x)
        gradient_kernel[(triton.cdiv(len(x), chunk),)](x, given.contiguous(), out, peaks, len(x), CHUNK=chunk)
        return out


def target(x):
    return Square.apply(x)


cases = [dict(n=2**25, training=False)]
checks = [dict(n=5000, training=True)]


def inputs(n, training):
    return (torch.randn(n, dtype=torch.float16, requires_grad=training),)
