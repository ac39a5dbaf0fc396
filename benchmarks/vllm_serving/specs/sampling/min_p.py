import torch

target = apply_min_p  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    return torch.randn(reqs, vocab), torch.randperm(reqs).int(), torch.rand(reqs) * 0.2 + 0.01
