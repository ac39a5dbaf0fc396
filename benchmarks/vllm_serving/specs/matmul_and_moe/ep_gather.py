import torch

target = ep_gather  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, hidden=7168) for n in (1, 256, 8192)]


def inputs(tokens, hidden):
    return (
        torch.randn(tokens * 8, hidden, dtype=torch.bfloat16),
        torch.randint(-1, 32, (tokens, 8), dtype=torch.int32),
        torch.rand(tokens, 8),
        torch.randperm(tokens * 8).int().view(tokens, 8),
        torch.empty(tokens, hidden, dtype=torch.bfloat16),
    )
