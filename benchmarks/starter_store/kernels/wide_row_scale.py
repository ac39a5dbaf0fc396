"""Scales each row to unit length and applies a gain to each column."""

import torch
import triton
import triton.language as tl


@triton.jit
def _row_scale(x_ptr, gain_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * width
    y_ptr += row * width

    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    gain = tl.load(gain_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=0) + eps)
    tl.store(y_ptr + cols, x * scale * gain, mask=cols < width)


def row_scale(x, gain, eps=1e-12):
    assert gain.is_contiguous()
    rows, width = x.shape
    x = x.contiguous()
    y = torch.zeros((rows, width), dtype=x.dtype, device=x.device)
    _row_scale[(rows,)](x, gain, y, width, eps, BLOCK=triton.next_power_of_2(width), num_warps=4)
    return y


target = row_scale
cases = [dict(rows=8192, width=4096), dict(rows=2048, width=18432), dict(rows=512, width=28672)]


def inputs(rows, width):
    fused = torch.randn(rows, 2 * width)  # the rows are one half of a fused projection
    return fused[:, :width], torch.randn(width)
