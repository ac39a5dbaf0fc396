"""split_reduction: Give each slice of a row its own program, which writes the slice's sum and centred sum of squares.
The normalising kernel merges these partials, so that no program has to walk the row serially for its statistics."""

import torch
import triton
import triton.language as tl


@triton.jit
def _partial_stats(x_ptr, stats_ptr, hidden, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    cols = part * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * hidden + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    total = tl.sum(x, axis=0)
    centred = tl.where(cols < hidden, x - total / tl.minimum(hidden - part * BLOCK, BLOCK), 0.0)
    tl.store(stats_ptr + row * 2 * SLOTS + part, total)
    tl.store(stats_ptr + (row * 2 + 1) * SLOTS + part, tl.sum(centred * centred, axis=0))


@triton.jit
def _layer_norm(x_ptr, w_ptr, b_ptr, y_ptr, stats_ptr, hidden, eps, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * hidden
    y_ptr += row * hidden

    part = tl.arange(0, SLOTS)
    counts = tl.minimum(tl.maximum(hidden - part * BLOCK, 0), BLOCK)
    sums = tl.load(stats_ptr + row * 2 * SLOTS + part, mask=counts > 0, other=0.0)
    mean = tl.sum(sums, axis=0) / hidden

    squares = tl.load(stats_ptr + (row * 2 + 1) * SLOTS + part, mask=counts > 0, other=0.0)
    shift = tl.where(counts > 0, sums / tl.maximum(counts, 1) - mean, 0.0)
    squares += counts * shift * shift
    rstd = tl.rsqrt(tl.sum(squares, axis=0) / hidden + eps)

    for start in range(0, hidden, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        w = tl.load(w_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        b = tl.load(b_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, (x - mean) * rstd * w + b, mask=cols < hidden)


def layer_norm(x, weight, bias, eps=1e-5):
    assert x.is_contiguous() and weight.is_contiguous() and bias.is_contiguous()
    rows, hidden = x.shape
    y = torch.empty_like(x)
    BLOCK = 1024
    splits = triton.cdiv(hidden, BLOCK)
    slots = triton.next_power_of_2(max(splits, 1))
    stats = torch.empty((rows, 2, slots), dtype=torch.float32, device=x.device)
    _partial_stats[(rows, splits)](x, stats, hidden, SLOTS=slots, BLOCK=BLOCK, num_warps=4)
    _layer_norm[(rows,)](x, weight, bias, y, stats, hidden, eps, SLOTS=slots, BLOCK=BLOCK, num_warps=4)
    return y
