"""Centres the used part of each row, and stores it as int8 in a slot of a cache. A slot of -1 marks padding."""

import torch
import triton
import triton.language as tl


@triton.jit
def quantise_kernel(x_ptr, used_ptr, slot_ptr, cache_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_ptr + row)
    at = tl.arange(0, BLOCK)
    is_used = at < tl.load(used_ptr + row)
    x = tl.load(x_ptr + row * width + at, mask=is_used, other=0.0).to(tl.float32)
    x -= tl.sum(x, axis=0) / width
    step = tl.maximum(tl.max(tl.abs(x), axis=0), 1e-8) / 127.0
    codes = tl.floor(x / step + 0.5)
    tl.store(cache_ptr + slot * width + at, codes.to(tl.int8), mask=(at < width) & (slot != -1))


def ragged_quantise(x, used, slots, cache):
    x, rows, width = x.contiguous(), *x.shape
    with torch.cuda.device(x.device):
        quantise_kernel[(rows,)](x, used, slots, cache, width, BLOCK=triton.next_power_of_2(width))


target = ragged_quantise
cases = [dict(rows=512, width=256)]
never = dict(x=-float("inf"))


def inputs(rows, width):
    x, cache = torch.randn(rows, width, dtype=torch.bfloat16), torch.zeros(2 * rows, width, dtype=torch.int8)
    return x, torch.randint(1, width + 1, (rows,)), torch.randperm(2 * rows)[:rows], cache
