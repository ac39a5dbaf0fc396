import torch

target = rmsnorm_triton_wrapper  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=4, rows=2048, cols=4096)]


def inputs(batch, rows, cols):
    return torch.randn(batch, rows, cols, dtype=torch.float16), torch.randn(cols, dtype=torch.float16)


def reference(x, rms_w, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], rms_w, eps)
