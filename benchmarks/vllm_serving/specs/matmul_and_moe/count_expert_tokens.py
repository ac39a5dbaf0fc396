import torch

target = count_expert_num_tokens  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n, experts=32) for n in (1, 256, 16384)]


def inputs(tokens, experts):
    return torch.randint(0, experts, (tokens, 8), dtype=torch.int32), experts
