import torch

target = context_attention_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=b, new=q, past=n) for b, q, n in ((1, 2048, 4096), (16, 4, 4096))]


def inputs(batch, new, past):
    pages = (past + 31) // 32 * 2
    q, k, v = (torch.randn(batch * new, n, 128, dtype=torch.bfloat16) for n in (32, 8, 8))
    return (
        q,
        k,
        v,
        torch.empty_like(q),
        torch.randn(batch * pages, 8, 16, 16, 8, dtype=torch.bfloat16),
        torch.randn(batch * pages, 8, 128, 16, dtype=torch.bfloat16),
        torch.randperm(batch * pages).int().view(batch, pages),
        torch.arange(batch + 1, dtype=torch.int32) * new,
        torch.full((batch,), past + new, dtype=torch.int32),
        new,
    )
