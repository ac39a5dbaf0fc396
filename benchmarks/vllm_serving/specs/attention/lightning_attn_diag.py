import torch

target = lightning_attn_diag_forward  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(heads=8, length=n) for n in (512, 4096, 32768)]


def inputs(heads, length):
    return (*(torch.randn(1, heads, length, 128, dtype=torch.bfloat16) for _ in range(3)), torch.rand(heads) * 0.1)
