"""A projection of DeepSeek-V3, for which vLLM ships a table of configs for the H100."""

import torch

target = w8a8_block_fp8_matmul  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=tokens, n=4608, k=7168) for tokens in (1, 64, 1024, 16_384)]
GROUP = 128


def inputs(tokens, n, k):
    a, b = (torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (tokens, n))
    a_scales, b_scales = (torch.rand(rows, -(-k // GROUP)) / 8 for rows in (tokens, -(-n // GROUP)))
    return a, b, a_scales, b_scales, [GROUP, GROUP], torch.bfloat16
