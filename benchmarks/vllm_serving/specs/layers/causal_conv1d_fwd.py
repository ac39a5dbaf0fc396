import torch

target = causal_conv1d_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=b, length=n, dim=4096) for b, n in ((1, 512), (4, 1024))]


def inputs(batch, length, dim):
    return (
        torch.randn(batch * length, dim, dtype=torch.bfloat16).T,
        torch.randn(dim, 4, dtype=torch.bfloat16),
        torch.randn(dim, dtype=torch.bfloat16),
        torch.randn(batch + 2, 3, dim, dtype=torch.bfloat16).transpose(1, 2),
        torch.arange(batch + 1, dtype=torch.int32) * length,
        torch.randperm(batch + 2)[:batch].int(),
        torch.rand(batch) > 0.5,
    )
