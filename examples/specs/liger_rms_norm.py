import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

target = LigerRMSNormFunction.apply
cases = [dict(rows=16_384, hidden=4096), dict(rows=262_144, hidden=128)]


def inputs(rows, hidden):
    x, weight = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(rows, hidden), (hidden,)])
    return x, weight, 1e-6
