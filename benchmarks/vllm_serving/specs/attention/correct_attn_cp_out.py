import torch

target = correct_attn_cp_out  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, heads=64, dim=128) for n in (1, 256, 4096)]


def inputs(tokens, heads, dim):
    return torch.randn(tokens, heads, dim, dtype=torch.bfloat16), torch.randn(4, tokens, heads), 1
