import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

target = LigerCrossEntropyFunction.apply
cases = [dict(tokens=4096, vocabulary=128_256), dict(tokens=16_384, vocabulary=32_000)]


def inputs(tokens, vocabulary):
    logits = torch.randn(tokens, vocabulary, dtype=torch.bfloat16, requires_grad=True)
    return logits, torch.randint(vocabulary, (tokens,)), None
