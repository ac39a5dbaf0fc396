import torch

target = softmax  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=4096, cols=4096)]


def inputs(rows, cols):
    return (torch.randn(rows, cols),)


def reference(x):
    return torch.softmax(x, dim=1)
