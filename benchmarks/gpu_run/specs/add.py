import torch

target = add  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(size=2**24)]


def inputs(size):
    return torch.randn(size), torch.randn(size)


def reference(x, y):
    return x + y
