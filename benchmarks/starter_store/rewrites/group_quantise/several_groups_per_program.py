"""rows_per_program: Treat neighbouring groups as the rows of one tile, and reduce each along the last axis. Each
program moves kilobytes with wide accesses, so starting programs no longer limits the rate."""

import torch
import triton
import triton.language as tl


@triton.jit
def _group_quantise(x_ptr, q_ptr, scale_ptr, hidden, groups, ROWS: tl.constexpr, GROUP: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = group * GROUP + tl.arange(0, GROUP)[None, :]
    mask = cols < hidden
    x = tl.load(x_ptr + token * hidden + cols, mask=mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True), 1e-10) / 127
    tl.store(q_ptr + token * hidden + cols, tl.floor(x / scale + 0.5).to(tl.int8), mask=mask)
    tl.store(scale_ptr + token * groups + group, scale, mask=group < groups)


def group_quantise(x, group_size=128):
    assert x.is_contiguous()
    tokens, hidden = x.shape
    groups = triton.cdiv(hidden, group_size)
    q = torch.empty((tokens, hidden), dtype=torch.int8, device=x.device)
    scales = torch.empty((tokens, groups), dtype=torch.float32, device=x.device)
    ROWS = 8
    grid = (tokens, triton.cdiv(groups, ROWS))
    _group_quantise[grid](x, q, scales, hidden, groups, ROWS=ROWS, GROUP=group_size, num_warps=2)
    return q, scales
