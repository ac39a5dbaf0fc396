import torch

target = swiglustep_and_mul  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, hidden=1280) for n in (1, 256, 16384)]


def inputs(tokens, hidden):
    return (torch.randn(tokens, 2 * hidden, dtype=torch.bfloat16),)
