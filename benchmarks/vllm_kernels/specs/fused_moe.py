"""A quarter of Mixtral 8x7B's experts' width, for which vLLM ships a table of configs for the H100."""

import torch

target = fused_experts  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=tokens, hidden=4096, width=3584) for tokens in (1, 64, 1024, 16_384)]
EXPERTS = 8


def inputs(tokens, hidden, width):
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
    w1 = torch.randn(EXPERTS, 2 * width, hidden, dtype=torch.bfloat16) * hidden**-0.5
    w2 = torch.randn(EXPERTS, hidden, width, dtype=torch.bfloat16) * width**-0.5
    first = torch.randint(EXPERTS, (tokens,))
    second = (first + torch.randint(1, EXPERTS, (tokens,))) % EXPERTS
    return x, w1, w2, torch.rand(tokens, 2), torch.stack([first, second], dim=1).to(torch.int32)
