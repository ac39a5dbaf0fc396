import torch

target = _l2_norm_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=16_384, cols=1024)]


def inputs(rows, cols):
    return (torch.randn(rows, cols),)


def reference(x, eps=1e-6):
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + eps)
