"""split_reduction: Give each slice of a long row its own program, which writes the slice's maximum and sum of
exponentials. A second small kernel rescales these partials to the common maximum and adds them. A few long rows then
fill the whole GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _partial_logsumexp(logits_ptr, peaks_ptr, totals_ptr, stride, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + token * stride + cols, mask=cols < vocab, other=-float("inf")).to(tl.float32)
    peak = tl.max(x, axis=0)
    shift = tl.where(peak == -float("inf"), 0.0, peak)
    slot = token * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks_ptr + slot, peak)
    tl.store(totals_ptr + slot, tl.sum(tl.exp(x - shift), axis=0))


@triton.jit
def _cross_entropy(logits_ptr, labels_ptr, loss_ptr, peaks_ptr, totals_ptr, stride, splits, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * stride

    peak = -float("inf")
    total = 0.0
    for start in range(0, splits, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(peaks_ptr + token * splits + cols, mask=cols < splits, other=-float("inf"))
        sums = tl.load(totals_ptr + token * splits + cols, mask=cols < splits, other=0.0)
        new_peak = tl.maximum(peak, tl.max(x, axis=0))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # banned words may fill a whole block
        total = total * tl.exp(peak - shift) + tl.sum(sums * tl.exp(x - shift), axis=0)
        peak = new_peak

    picked = tl.load(logits_ptr + tl.load(labels_ptr + token)).to(tl.float32)
    tl.store(loss_ptr + token, peak - picked + tl.log(total))


def cross_entropy(logits, labels):
    assert logits.stride(1) == 1 and labels.is_contiguous()
    tokens, vocab = logits.shape
    loss = torch.empty(tokens, dtype=torch.float32, device=logits.device)
    BLOCK = 4096
    splits = triton.cdiv(vocab, BLOCK)
    peaks = torch.empty((tokens, splits), dtype=torch.float32, device=logits.device)
    totals = torch.empty((tokens, splits), dtype=torch.float32, device=logits.device)
    _partial_logsumexp[(tokens, splits)](logits, peaks, totals, logits.stride(0), vocab, BLOCK=BLOCK, num_warps=4)
    _cross_entropy[(tokens,)](logits, labels, loss, peaks, totals, logits.stride(0), splits, BLOCK=64, num_warps=1)
    return loss
