import torch

target = lightning_attn_kv_reduce_forward  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(heads=8, blocks=n) for n in (2, 16, 128)]


def inputs(heads, blocks):
    return (
        torch.rand(heads) * 0.01,
        torch.randn(1, heads, blocks, 128, 128),
        torch.randn(1, heads, 128, 128),
        blocks * 256,
    )
