"""PyTorch code with no Triton in it: RMS normalisation and then a SiLU gate, as in a gated linear attention block."""

import torch
import torch.nn.functional as F


def gated_norm(x, gate, weight, eps=1e-6):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return (normed * weight * F.silu(gate.float())).to(x.dtype)


target = gated_norm
cases = [dict(rows=16_384, cols=2048), dict(rows=131_072, cols=128)]


def inputs(rows, cols):
    x, gate = (torch.randn(rows, cols, dtype=torch.float16) for _ in range(2))
    return x, gate, torch.randn(cols, dtype=torch.float16)
