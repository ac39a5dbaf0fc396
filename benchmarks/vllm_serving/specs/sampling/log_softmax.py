import torch

target = log_softmax  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    return (torch.randn(reqs, vocab),)
