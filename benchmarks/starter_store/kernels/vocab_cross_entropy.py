"""Cross-entropy loss of each token over a large vocabulary."""

import torch
import triton
import triton.language as tl


@triton.jit
def _cross_entropy(logits_ptr, labels_ptr, loss_ptr, stride, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * stride

    peak = -float("inf")
    total = 0.0
    for start in range(0, vocab, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + cols, mask=cols < vocab, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, axis=0))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # banned words may fill a whole block
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift), axis=0)
        peak = new_peak

    picked = tl.load(logits_ptr + tl.load(labels_ptr + token)).to(tl.float32)
    tl.store(loss_ptr + token, peak - picked + tl.log(total))


def cross_entropy(logits, labels):
    assert logits.stride(1) == 1 and labels.is_contiguous()
    tokens, vocab = logits.shape
    loss = torch.empty(tokens, dtype=torch.float32, device=logits.device)
    _cross_entropy[(tokens,)](logits, labels, loss, logits.stride(0), vocab, BLOCK=2048, num_warps=8)
    return loss


target = cross_entropy
cases = [dict(tokens=8, vocab=256000), dict(tokens=48, vocab=151936), dict(tokens=1024, vocab=128256)]


def inputs(tokens, vocab):
    return torch.randn(tokens, vocab, dtype=torch.bfloat16) * 3, torch.randint(0, vocab, (tokens,))
