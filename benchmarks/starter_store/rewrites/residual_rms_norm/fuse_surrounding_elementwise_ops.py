"""fusion: Do the addition and the cast before the kernel, and the multiplication after it, inside the kernel,
rounding at the same points. One launch replaces four, and no intermediate tensor goes through memory."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(x_ptr, residual_ptr, w_ptr, y_ptr, summed_ptr, hidden, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < hidden
    x = tl.load(x_ptr + row * hidden + cols, mask=mask, other=0.0)
    residual = tl.load(residual_ptr + row * hidden + cols, mask=mask, other=0.0)
    x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    tl.store(summed_ptr + row * hidden + cols, x, mask=mask)
    x = x.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=0) / hidden + eps)
    w = tl.load(w_ptr + cols, mask=mask, other=0.0)
    tl.store(y_ptr + row * hidden + cols, (x * rstd).to(w.dtype).to(tl.float32) * w.to(tl.float32), mask=mask)


def residual_rms_norm(x, residual, weight, eps=1e-6):
    assert x.is_contiguous() and residual.is_contiguous() and weight.is_contiguous()
    assert x.shape == residual.shape and x.dtype == residual.dtype == weight.dtype
    rows, hidden = x.shape
    summed = torch.empty_like(x)
    y = torch.empty_like(x)
    _rms_norm[(rows,)](x, residual, weight, y, summed, hidden, eps, BLOCK=triton.next_power_of_2(hidden), num_warps=8)
    return y, summed
