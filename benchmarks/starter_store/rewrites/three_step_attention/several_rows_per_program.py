"""rows_per_program: Normalise several rows of scores in each program of the softmax. Fewer programs have to start,
and each has more loads in flight.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _scores(q_ptr, k_ptr, s_ptr, scale, seq, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    first = tl.program_id(2).to(tl.int64) * seq
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + (first + rows) * DIM + dims[None, :], mask=rows < seq, other=0.0)
    k = tl.load(k_ptr + (first + cols) * DIM + dims[:, None], mask=cols < seq, other=0.0)
    tl.store(s_ptr + (first + rows) * seq + cols, tl.dot(q, k) * scale, mask=(rows < seq) & (cols < seq))


@triton.jit
def _softmax(s_ptr, p_ptr, n_rows, seq, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (row < n_rows) & (cols < seq)
    scores = tl.load(s_ptr + row * seq + cols, mask=mask, other=float("-inf"))
    p = tl.exp(scores - tl.max(scores, axis=1, keep_dims=True))
    tl.store(p_ptr + row * seq + cols, p / tl.sum(p, axis=1, keep_dims=True), mask=mask)


@triton.jit
def _mix(p_ptr, v_ptr, out_ptr, seq, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    first = tl.program_id(1).to(tl.int64) * seq
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    acc = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, seq, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        p = tl.load(p_ptr + (first + rows) * seq + cols[None, :], mask=(rows < seq) & (cols[None, :] < seq), other=0.0)
        v = tl.load(v_ptr + (first + cols[:, None]) * DIM + dims, mask=cols[:, None] < seq, other=0.0)
        acc = tl.dot(p, v, acc)
    tl.store(out_ptr + (first + rows) * DIM + dims, acc, mask=rows < seq)


def three_step_attention(q, k, v):
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    batch, heads, seq, dim = q.shape
    scores = torch.empty((batch, heads, seq, seq), dtype=torch.float32, device=q.device)
    probs = torch.empty_like(scores, dtype=q.dtype)
    out = torch.empty_like(q)
    BLOCK_M = 64
    BLOCK_N = 64
    grid = (triton.cdiv(seq, BLOCK_M), triton.cdiv(seq, BLOCK_N), batch * heads)
    _scores[grid](q, k, scores, dim**-0.5, seq, DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, num_warps=4)
    ROWS = 4
    n_rows = batch * heads * seq
    grid = (triton.cdiv(n_rows, ROWS),)
    _softmax[grid](scores, probs, n_rows, seq, ROWS=ROWS, BLOCK=triton.next_power_of_2(seq), num_warps=4)
    grid = (triton.cdiv(seq, BLOCK_M), batch * heads)
    _mix[grid](probs, v, out, seq, DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, num_warps=4)
    return out
