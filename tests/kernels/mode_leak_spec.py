import torch

target = double  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(n=1 << 20)]


def inputs(n):
    return (torch.randn(n),)
