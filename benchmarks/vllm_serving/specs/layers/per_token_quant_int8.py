import torch

target = per_token_quant_int8  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, hidden=7168) for n in (1, 256, 16384)]


def inputs(tokens, hidden):
    return (torch.randn(tokens, hidden, dtype=torch.bfloat16),)
