import torch

target = mean_dim  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=4096, cols=4096)]


def inputs(rows, cols):
    return torch.randn(rows, cols), 1


def reference(x, dim, keepdim=False):
    return x.mean(dim, keepdim=keepdim)
