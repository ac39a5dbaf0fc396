import torch

target = apply_penalties  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    return (
        torch.randn(reqs, vocab),
        torch.randperm(reqs).int(),
        torch.randint(0, vocab, (reqs,), dtype=torch.int32),
        torch.zeros(reqs, dtype=torch.int32),
        torch.rand(reqs) + 1,
        torch.rand(reqs),
        torch.rand(reqs),
        torch.randint(0, 2**31 - 1, (reqs, (vocab + 31) // 32), dtype=torch.int32),
        torch.randint(0, 3, (reqs, vocab), dtype=torch.int32),
        0,
    )
