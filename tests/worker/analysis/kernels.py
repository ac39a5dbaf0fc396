"""Small kernels whose work can be counted on paper."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def copy(x, y, n, stride, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.load(x + offsets * stride, offsets < n), offsets < n)


@triton.jit
def sine(x, y, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, libdevice.sin(tl.load(x + offsets)))


@triton.jit
def matmul(a, b, c, n, BLOCK: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    left = a + rows[:, None] * n + tl.arange(0, DEPTH)[None, :]
    right = b + tl.arange(0, DEPTH)[:, None] * n + columns[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(0, n, DEPTH):
        total = tl.dot(tl.load(left), tl.load(right), total, input_precision=PRECISION)
        left += DEPTH
        right += DEPTH * n
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@triton.jit
def described_matmul(a, b, c, n, BLOCK: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [n, n], [n, 1], [BLOCK, BLOCK])
    right = tl.make_tensor_descriptor(b, [n, n], [n, 1], [BLOCK, BLOCK])
    result = tl.make_tensor_descriptor(c, [n, n], [n, 1], [BLOCK, BLOCK])
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, n, BLOCK):
        total = tl.dot(left.load([row, k]), right.load([k, column]), total)
    result.store([row, column], total.to(tl.float16))


@triton.jit
def normalise(x, y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * n
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        total += tl.load(x + row + offsets, offsets < n, 0.0)
    scale = 1 / tl.sum(total)
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(y + row + offsets, tl.load(x + row + offsets, offsets < n) * scale, offsets < n)


@triton.jit
def normalise_backwards(x, y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * n + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        total += tl.load(x + row + start)
    for start in range(0, n, BLOCK):
        tl.store(y + row + (n - BLOCK - start), tl.load(x + row + (n - BLOCK - start)) / tl.sum(total))


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * n + offsets, offsets < n, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + tl.program_id(0) * n + offsets, powers / tl.sum(powers), offsets < n)


@triton.jit
def prefix_sums(x, y, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0) + 1):
        total += tl.load(x + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(y + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), total)


@triton.jit
def ragged_sums(x, y, lengths, stride, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.load(lengths + tl.program_id(0)), BLOCK):
        total += tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, BLOCK))
    tl.store(y + tl.program_id(0), tl.sum(total))


@triton.jit
def fill_while(y, n, active, BLOCK: tl.constexpr):
    if tl.program_id(0) >= active:
        return
    start = tl.program_id(0) * BLOCK
    while start < n:
        tl.store(y + start + tl.arange(0, BLOCK), 0.0)
        start += active * BLOCK


@triton.jit
def nested_fill(y, outer, inner, BLOCK: tl.constexpr):
    pointers = y + tl.arange(0, BLOCK)
    for i in range(outer):
        for _ in range(inner):
            if i % 2 == 0:
                tl.store(pointers, tl.exp(tl.load(pointers)))
            pointers += BLOCK


@triton.jit
def gather(table, indices, y, WIDTH: tl.constexpr):
    row = tl.load(indices + tl.program_id(0))
    values = tl.load(table + row * WIDTH + tl.arange(0, WIDTH))
    tl.store(y + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), values)


@triton.jit
def accumulate(x, y, slots, BLOCK: tl.constexpr):
    total = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    tl.atomic_add(y + tl.program_id(0) % slots * 8, total)
