"""rows_per_program: Normalise a tile of short rows in each program, reducing along the tile's last axis. There are
far fewer programs to start, each thread makes wide loads, and the weights are read once for the tile."""

import torch
import triton
import triton.language as tl


@triton.jit
def _head_norm(x_ptr, w_ptr, y_ptr, total_heads, dim, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (head < total_heads) & (cols < dim)
    x = tl.load(x_ptr + head * dim + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + cols, mask=cols < dim, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / dim + eps)
    tl.store(y_ptr + head * dim + cols, x * rstd * w, mask=mask)


def head_norm(x, weight, eps=1e-6):
    assert x.is_contiguous() and weight.is_contiguous()
    tokens, heads, dim = x.shape
    y = torch.empty_like(x)
    ROWS = 16
    grid = (triton.cdiv(tokens * heads, ROWS),)
    _head_norm[grid](x, weight, y, tokens * heads, dim, eps, ROWS=ROWS, BLOCK=triton.next_power_of_2(dim), num_warps=4)
    return y
