"""register_pressure: Walk a wide row in blocks of a fixed size, once for the statistic and once for the output,
instead of holding all of it at once. Nothing spills, and more programs fit on an SM, which outweighs the second
read."""

import torch
import triton
import triton.language as tl


@triton.jit
def _row_scale(x_ptr, gain_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * width
    y_ptr += row * width

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares, axis=0) + eps)

    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
        gain = tl.load(gain_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, x * scale * gain, mask=cols < width)


def row_scale(x, gain, eps=1e-12):
    assert gain.is_contiguous()
    rows, width = x.shape
    x = x.contiguous()
    y = torch.zeros((rows, width), dtype=x.dtype, device=x.device)
    _row_scale[(rows,)](x, gain, y, width, eps, BLOCK=4096, num_warps=8)
    return y
