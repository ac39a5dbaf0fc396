import torch

target = kldivergence  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(size=2**24)]


def inputs(size):
    return torch.rand(size) + 0.01, torch.rand(size) + 0.01


def reference(x, y):
    return x * torch.log(x / y)
