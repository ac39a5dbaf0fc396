import torch

target = rms_norm  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, hidden=4096) for n in (1, 256, 16384)]


def inputs(tokens, hidden):
    return torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(hidden, dtype=torch.bfloat16)
