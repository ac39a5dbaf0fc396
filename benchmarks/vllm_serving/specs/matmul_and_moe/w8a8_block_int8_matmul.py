import torch

target = w8a8_block_int8_matmul  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(m=m, n=4096, k=4096) for m in (1, 64, 4096)]


def inputs(m, n, k):
    a, b = (torch.randint(-127, 127, (r, k), dtype=torch.int8) for r in (m, n))
    return a, b, torch.rand(m, (k + 127) // 128) / 100, torch.rand((n + 127) // 128, (k + 127) // 128) / 100, [128, 128]
