import torch

target = reshape_and_cache_flash_diffkv  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, heads=8) for n in (1, 256, 16384)]


def inputs(tokens, heads):
    blocks = tokens // 16 + 2
    k, v = (torch.randn(tokens, heads, d, dtype=torch.bfloat16) for d in (192, 128))
    return (
        k,
        v,
        torch.zeros(blocks, 16, heads, 320, dtype=torch.bfloat16),
        torch.randperm(blocks * 16)[:tokens],
        "auto",
        torch.ones(()),
        torch.ones(()),
    )
