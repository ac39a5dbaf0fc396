import torch

target = decode_softmax_reducev_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=b) for b in (1, 32, 512)]


def inputs(batch):
    q = torch.randn(batch, 32, 128, dtype=torch.bfloat16)
    return (
        torch.randn(batch, 32, 16, 129),
        q,
        torch.empty_like(q),
        torch.empty(batch, 32),
        q,
        torch.full((batch,), 4096, dtype=torch.int32),
        16,
    )
