import torch
from fla.ops.simple_gla.chunk import chunk_simple_gla

target = chunk_simple_gla
cases = [dict(batch=4, length=4096, heads=16, width=128)]


def inputs(batch, length, heads, width):
    q, k, v = (torch.randn(batch, length, heads, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    return q, k, v, (-torch.rand(batch, length, heads) / 8).requires_grad_()
