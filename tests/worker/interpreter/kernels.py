"""Kernels of the usual kinds, shared by the tests."""

import triton
import triton.language as tl


@triton.jit
def unary(X, Out, F: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + offsets, F(tl.load(X + offsets)))


@triton.jit
def binary(X, Y, Out, F: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + offsets, F(tl.load(X + offsets), tl.load(Y + offsets)))


@triton.jit
def softmax(X, Out, columns, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * columns + lanes
    x = tl.load(X + offsets, mask=lanes < columns, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(Out + offsets, weights / tl.sum(weights, 0), mask=lanes < columns)


@triton.jit
def matmul(A, B, C, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    steps = tl.arange(0, DEPTH)
    a_pointers = A + (rows[:, None] % M) * K + steps[None, :]
    b_pointers = B + steps[:, None] * N + columns[None, :] % N
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, DEPTH):
        a = tl.load(a_pointers, mask=steps[None, :] < K - k, other=0.0)
        b = tl.load(b_pointers, mask=steps[:, None] < K - k, other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        a_pointers += DEPTH
        b_pointers += DEPTH * N
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(C + rows[:, None] * N + columns[None, :], total, mask=inside)


@triton.jit
def causal_attention(Q, K, V, Out, length, D: tl.constexpr, TILE: tl.constexpr):
    start, head = tl.program_id(0) * TILE, tl.program_id(1) * length * D
    q_block = tl.make_block_ptr(Q + head, (length, D), (D, 1), (start, 0), (TILE, D), (1, 0))
    k_block = tl.make_block_ptr(K + head, (D, length), (1, D), (0, 0), (D, TILE), (0, 1))
    v_block = tl.make_block_ptr(V + head, (length, D), (D, 1), (0, 0), (TILE, D), (1, 0))
    q = tl.load(q_block, boundary_check=(0,), padding_option="zero")
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, D), tl.float32)
    lanes = tl.arange(0, TILE)
    for key in range(0, start + TILE, TILE):
        scores = tl.dot(q, tl.load(k_block, boundary_check=(1,), padding_option="zero")) * D**-0.5
        scores = tl.where(start + lanes[:, None] >= key + lanes[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        v = tl.load(v_block, boundary_check=(0,), padding_option="zero")
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), higher
        k_block, v_block = tl.advance(k_block, (0, TILE)), tl.advance(v_block, (TILE, 0))
    out_block = tl.make_block_ptr(Out + head, (length, D), (D, 1), (start, 0), (TILE, D), (1, 0))
    tl.store(out_block, (total / mass[:, None]).to(Out.dtype.element_ty), boundary_check=(0,))
