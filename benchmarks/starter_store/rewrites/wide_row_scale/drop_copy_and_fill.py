"""remove_host_work: Pass the input's strides to the kernel instead of making a contiguous copy, and leave the output
uninitialised, since the kernel writes all of it. Two launches and their passes over memory go away."""

import torch
import triton
import triton.language as tl


@triton.jit
def _row_scale(x_ptr, gain_ptr, y_ptr, stride_row, stride_col, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride_row
    y_ptr += row * width

    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + cols.to(tl.int64) * stride_col, mask=cols < width, other=0.0).to(tl.float32)
    gain = tl.load(gain_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=0) + eps)
    tl.store(y_ptr + cols, x * scale * gain, mask=cols < width)


def row_scale(x, gain, eps=1e-12):
    assert gain.is_contiguous()
    rows, width = x.shape
    y = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _row_scale[(rows,)](x, gain, y, *x.stride(), width, eps, BLOCK=triton.next_power_of_2(width), num_warps=4)
    return y
