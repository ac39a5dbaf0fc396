"""A kernel file small enough to write out in a test, and quick to check."""

import textwrap

KERNEL = """import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < size)
    tl.store(out_ptr + at, x * 3, mask=at < size)


def scale(x):
    out = torch.empty_like(x)
    BLOCK = 32
    scale_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), BLOCK=BLOCK)
    return out
"""

SPEC = """

target = scale
cases = [dict(size=1 << 20)]


def inputs(size):
    return (torch.randn(size),)
"""
SECOND_ENTRY = """

def scale_twice(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 16),)](scale(x), out, x.numel(), BLOCK=16)
    return out


target = [scale, scale_twice]
cases = [dict(size=1 << 20)]
checks = [dict(size=77)]


def inputs(size, entry):
    return (torch.randn(size * (2 if entry == "scale_twice" else 1)),)
"""


def kernel_file(folder, *edits, spec=SPEC, then="", name="kernel.py"):
    text = KERNEL + spec + textwrap.dedent(then)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path = folder / name
    path.write_text(text, encoding="utf-8")
    return path
