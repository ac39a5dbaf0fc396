import torch

target = swiglu_forward  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=2048, cols=11_008)]


def inputs(rows, cols):
    return torch.randn(rows, cols, dtype=torch.float16), torch.randn(rows, cols, dtype=torch.float16)


def reference(a, b):
    return a, b, torch.nn.functional.silu(a) * b
