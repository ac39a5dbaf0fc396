import torch

target = apply_grammar_bitmask  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    return (
        torch.randn(reqs, vocab),
        torch.randperm(reqs).int(),
        torch.randint(-(2**31), 2**31 - 1, (reqs, (vocab + 31) // 32), dtype=torch.int32),
        vocab,
    )
