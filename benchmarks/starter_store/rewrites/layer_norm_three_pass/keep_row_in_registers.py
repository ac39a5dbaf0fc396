"""single_pass: Load the whole row once and take the mean, the centred variance and the output from registers. The row
is no longer read again for each step, and the variance is as stable as before."""

import torch
import triton
import triton.language as tl

DOMAIN = {"x.shape[1]": {"min": 1, "max": 16384}}


@triton.jit
def _layer_norm(x_ptr, w_ptr, b_ptr, y_ptr, hidden, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * hidden
    y_ptr += row * hidden

    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / hidden

    centred = tl.where(cols < hidden, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=0) / hidden + eps)

    w = tl.load(w_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    b = tl.load(b_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    tl.store(y_ptr + cols, centred * rstd * w + b, mask=cols < hidden)


def layer_norm(x, weight, bias, eps=1e-5):
    assert x.is_contiguous() and weight.is_contiguous() and bias.is_contiguous()
    rows, hidden = x.shape
    y = torch.empty_like(x)
    _layer_norm[(rows,)](x, weight, bias, y, hidden, eps, BLOCK=triton.next_power_of_2(hidden), num_warps=8)
    return y
