"""An nn.Module with a parameter that starts as ones, a submodule, a buffer that it updates, and an option."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def scale_kernel(x, weight, bias, out, gain, cols, BLOCK: tl.constexpr):
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * cols + col, col < cols
    scaled = tl.load(x + at, mask=mask) * tl.load(weight + col, mask=mask) * gain
    tl.store(out + at, scaled + tl.load(bias + col, mask=mask), mask=mask)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, gain):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        scale_kernel[(rows, triton.cdiv(cols, 16))](x, weight, bias, out, gain, cols, BLOCK=16)
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * ctx.gain, (grad * x).sum(0) * ctx.gain, grad.sum(0), None


class Shift(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(cols))


class GatedScale(nn.Module):
    """Scales each column, and shifts it."""

    def __init__(self, cols, gain=0.5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.shift = Shift(cols)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.gain = gain

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        return self.project(x)

    def project(self, x):
        return Scale.apply(x, self.weight, self.shift.bias, self.gain)


target = GatedScale.forward
cases = [dict(rows=4096, cols=4096)]


def inputs(rows, cols):
    return GatedScale(cols), torch.randn(rows, cols, requires_grad=True)
