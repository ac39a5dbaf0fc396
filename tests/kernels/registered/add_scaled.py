"""An operator that changes its argument, and that callers reach through a wrapper."""

import torch
import triton
import triton.language as tl
from serving_library import direct_register_custom_op


@triton.jit
def add_kernel(total, x, scale, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + i, tl.load(total + i, mask=i < n) + tl.load(x + i, mask=i < n) * scale, mask=i < n)


def add_scaled(total: torch.Tensor, x: torch.Tensor, scale: float = 1.0) -> None:
    assert total.is_contiguous() and x.is_contiguous()
    add_kernel[(triton.cdiv(x.numel(), 32),)](total, x, scale, x.numel(), BLOCK=32)


def add_scaled_fake(total: torch.Tensor, x: torch.Tensor, scale: float = 1.0) -> None:
    pass


direct_register_custom_op(
    op_name="add_scaled",
    op_func=add_scaled,
    mutates_args=["total"],
    fake_impl=add_scaled_fake,
    dispatch_key="CUDA",
)


def accumulate(total, x):
    torch.ops.serving.add_scaled(total, x, scale=0.5)
    return total


target = [torch.ops.serving.add_scaled, accumulate]
cases = [dict(n=1 << 24)]


def inputs(n):
    return torch.randn(n), torch.randn(n)
