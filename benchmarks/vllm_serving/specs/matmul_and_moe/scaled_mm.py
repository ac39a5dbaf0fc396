import torch

target = triton_scaled_mm  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(m=m, n=4096, k=4096) for m in (1, 64, 4096)]


def inputs(m, n, k):
    a, b = (torch.randint(-127, 127, (r, k), dtype=torch.int8) for r in (m, n))
    return a, b.T, torch.rand(m, 1) / 100, torch.rand(n, 1) / 100, torch.bfloat16
