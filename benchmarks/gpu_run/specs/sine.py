import torch

target = call_kernel  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(size=2**24)]


def inputs(size):
    return (torch.randn(size),)


def reference(x):
    return torch.sin(x)
