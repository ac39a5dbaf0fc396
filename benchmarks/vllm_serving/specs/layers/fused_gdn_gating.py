import torch

target = fused_gdn_gating  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, heads=32) for n in (1, 256, 16384)]


def inputs(tokens, heads):
    return (
        torch.randn(heads),
        torch.randn(tokens, heads, dtype=torch.bfloat16),
        torch.randn(tokens, heads, dtype=torch.bfloat16),
        torch.randn(heads),
    )
