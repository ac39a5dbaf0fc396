"""Sums each row of bytes exactly. Only rows far longer than a check's would show that a float32 sum rounds."""

import torch
import triton
import triton.language as tl


@triton.jit
def sums_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros([BLOCK], tl.int32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + row * cols + at, mask=at < cols, other=0)
    tl.store(out_ptr + row, tl.sum(sums))


def byte_sums(x):
    rows, cols = x.shape
    out = torch.empty(rows, dtype=torch.int32, device=x.device)
    sums_kernel[(rows,)](x.contiguous(), out, cols, BLOCK=256)
    return out


target = byte_sums
cases = [dict(rows=8, cols=1_000_000)]


def inputs(rows, cols):
    return (torch.randint(0, 128, (rows, cols), dtype=torch.int8),)
