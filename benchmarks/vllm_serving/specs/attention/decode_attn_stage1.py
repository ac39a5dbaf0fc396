import torch

target = decode_att_m_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=b, length=n) for b, n in ((1, 16384), (16, 4096), (128, 1024))]


def inputs(batch, length):
    pages = (length + 15) // 16
    k, v = (torch.randn(batch * pages * 16, 8, 128, dtype=torch.bfloat16) for _ in range(2))
    return (
        torch.randn(batch, 32, 128, dtype=torch.bfloat16),
        k,
        v,
        torch.zeros(batch, 32, 4, 129),
        torch.randperm(batch * pages).int().view(batch, pages),
        torch.full((batch,), length, dtype=torch.int32),
        4,
        0.088,
        16,
    )
