"""Adds the residual stream and RMS-normalises the sum, returning both."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(x_ptr, y_ptr, hidden, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < hidden
    x = tl.load(x_ptr + row * hidden + cols, mask=mask, other=0.0)
    rstd = tl.rsqrt(tl.sum(x * x, axis=0) / hidden + eps)
    tl.store(y_ptr + row * hidden + cols, x * rstd, mask=mask)


def residual_rms_norm(x, residual, weight, eps=1e-6):
    assert x.is_contiguous() and residual.is_contiguous() and weight.is_contiguous()
    assert x.shape == residual.shape and x.dtype == residual.dtype == weight.dtype
    rows, hidden = x.shape
    summed = x + residual
    y = torch.empty_like(x)
    _rms_norm[(rows,)](summed.float(), y, hidden, eps, BLOCK=triton.next_power_of_2(hidden), num_warps=8)
    return y * weight, summed


target = residual_rms_norm
cases = [dict(rows=256, hidden=8192), dict(rows=4096, hidden=4096), dict(rows=16384, hidden=3584)]


def inputs(rows, hidden):
    x, residual = torch.randn(rows, hidden, dtype=torch.bfloat16), torch.randn(rows, hidden, dtype=torch.bfloat16)
    return x, residual, torch.randn(hidden, dtype=torch.bfloat16)
