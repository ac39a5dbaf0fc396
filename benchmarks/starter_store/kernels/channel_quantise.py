"""Quantises a row-major weight matrix to int8, with one scale for each column."""

import torch
import triton
import triton.language as tl


@triton.jit
def _channel_quantise(w_ptr, q_ptr, scale_ptr, rows, channels, BLOCK: tl.constexpr):
    channel = tl.program_id(0)

    peaks = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = row < rows
        w = tl.load(w_ptr + row * channels + channel, mask=mask, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(w))
    scale = tl.maximum(tl.max(peaks, axis=0), 1e-10) / 127
    tl.store(scale_ptr + channel, scale)

    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = row < rows
        w = tl.load(w_ptr + row * channels + channel, mask=mask, other=0.0).to(tl.float32)
        tl.store(q_ptr + row * channels + channel, tl.floor(w / scale + 0.5).to(tl.int8), mask=mask)


def channel_quantise(w):
    assert w.is_contiguous()
    rows, channels = w.shape
    q = torch.empty((rows, channels), dtype=torch.int8, device=w.device)
    scales = torch.empty(channels, dtype=torch.float32, device=w.device)
    _channel_quantise[(channels,)](w, q, scales, rows, channels, BLOCK=512, num_warps=4)
    return q, scales


target = channel_quantise
cases = [dict(rows=1024, channels=3072), dict(rows=4096, channels=14336), dict(rows=11008, channels=4096)]


def inputs(rows, channels):
    return (torch.randn(rows, channels, dtype=torch.float16) * 0.02,)
