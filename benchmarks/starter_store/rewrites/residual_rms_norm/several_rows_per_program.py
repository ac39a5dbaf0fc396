"""rows_per_program: Normalise several rows in each program as one tile, so that fewer programs start and each has
more loads in flight."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(x_ptr, y_ptr, rows, hidden, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (cols < hidden)
    x = tl.load(x_ptr + row * hidden + cols, mask=mask, other=0.0)
    rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / hidden + eps)
    tl.store(y_ptr + row * hidden + cols, x * rstd, mask=mask)


def residual_rms_norm(x, residual, weight, eps=1e-6):
    assert x.is_contiguous() and residual.is_contiguous() and weight.is_contiguous()
    assert x.shape == residual.shape and x.dtype == residual.dtype == weight.dtype
    rows, hidden = x.shape
    summed = x + residual
    y = torch.empty_like(x)
    ROWS = 2
    grid = (triton.cdiv(rows, ROWS),)
    _rms_norm[grid](summed.float(), y, rows, hidden, eps, ROWS=ROWS, BLOCK=triton.next_power_of_2(hidden), num_warps=8)
    return y * weight, summed
