"""Layer normalisation over the last axis, with a weight and a bias."""

import torch
import triton
import triton.language as tl


@triton.jit
def _layer_norm(x_ptr, w_ptr, b_ptr, y_ptr, hidden, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * hidden
    y_ptr += row * hidden

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, hidden, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / hidden

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, hidden, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        centred = tl.where(cols < hidden, x - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, axis=0) / hidden + eps)

    for start in range(0, hidden, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        w = tl.load(w_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        b = tl.load(b_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, (x - mean) * rstd * w + b, mask=cols < hidden)


def layer_norm(x, weight, bias, eps=1e-5):
    assert x.is_contiguous() and weight.is_contiguous() and bias.is_contiguous()
    rows, hidden = x.shape
    y = torch.empty_like(x)
    _layer_norm[(rows,)](x, weight, bias, y, hidden, eps, BLOCK=1024, num_warps=4)
    return y


target = layer_norm
cases = [dict(rows=32768, hidden=1024), dict(rows=8192, hidden=4096), dict(rows=4096, hidden=12288)]


def inputs(rows, hidden):
    weight, bias = torch.randn(hidden, dtype=torch.float16), torch.randn(hidden, dtype=torch.float16)
    return torch.randn(rows, hidden, dtype=torch.float16), weight, bias
