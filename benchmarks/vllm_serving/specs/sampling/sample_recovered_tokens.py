import torch

target = sample_recovered_tokens  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    n = reqs * 3
    return (
        torch.arange(1, reqs + 1, dtype=torch.int32) * 3,
        torch.randint(0, vocab, (n,), dtype=torch.int32),
        torch.randn(n, vocab).softmax(-1),
        torch.randn(n, vocab).softmax(-1),
        torch.rand(reqs, vocab) + 0.01,
        3,
        vocab,
    )
