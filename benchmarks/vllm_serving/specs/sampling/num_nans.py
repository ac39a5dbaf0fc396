import torch

target = get_num_nans  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(reqs=n, vocab=128256) for n in (1, 16, 256)]


def inputs(reqs, vocab):
    x = torch.randn(reqs, vocab)
    return (torch.where(x > 2, float("nan"), x),)
