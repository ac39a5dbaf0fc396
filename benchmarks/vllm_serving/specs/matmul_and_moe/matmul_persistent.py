import torch

target = matmul_persistent  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(m=m, n=4096, k=4096) for m in (1, 64, 4096)]


def inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.bfloat16), torch.randn(n, k, dtype=torch.bfloat16).T
