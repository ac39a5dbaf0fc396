"""Bidirectional attention as a product, a softmax and a second product."""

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
def _softmax(s_ptr, p_ptr, seq, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    scores = tl.load(s_ptr + row * seq + cols, mask=cols < seq, other=float("-inf"))
    p = tl.exp(scores - tl.max(scores, axis=0))
    tl.store(p_ptr + row * seq + cols, p / tl.sum(p, axis=0), mask=cols < seq)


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
    _softmax[(batch * heads * seq,)](scores, probs, seq, BLOCK=triton.next_power_of_2(seq), num_warps=4)
    grid = (triton.cdiv(seq, BLOCK_M), batch * heads)
    _mix[grid](probs, v, out, seq, DIM=dim, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, num_warps=4)
    return out


target = three_step_attention
cases = [dict(batch=32, heads=12, seq=512), dict(batch=8, heads=16, seq=1024), dict(batch=1, heads=10, seq=4096)]


def inputs(batch, heads, seq):
    return tuple(torch.randn(batch, heads, seq, 64, dtype=torch.float16) for _ in range(3))
