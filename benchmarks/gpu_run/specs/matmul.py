import torch

target = matmul  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(m=4096, n=4096, k=4096)]


def inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.float16), torch.randn(k, n, dtype=torch.float16)


def reference(a, b):
    return a @ b
