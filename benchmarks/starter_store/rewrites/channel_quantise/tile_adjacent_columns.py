"""coalescing: Give each program a strip of adjacent columns and walk down it in tiles whose last axis is contiguous.
Every memory sector that is fetched or written is then used in full, instead of for one element."""

import torch
import triton
import triton.language as tl


@triton.jit
def _channel_quantise(w_ptr, q_ptr, scale_ptr, rows, channels, BLOCK: tl.constexpr, COLS: tl.constexpr):
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]

    peaks = tl.zeros([BLOCK, COLS], tl.float32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        mask = (row < rows) & (channel < channels)
        w = tl.load(w_ptr + row * channels + channel, mask=mask, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(w))
    scale = tl.maximum(tl.max(peaks, axis=0, keep_dims=True), 1e-10) / 127
    tl.store(scale_ptr + channel, scale, mask=channel < channels)

    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        mask = (row < rows) & (channel < channels)
        w = tl.load(w_ptr + row * channels + channel, mask=mask, other=0.0).to(tl.float32)
        tl.store(q_ptr + row * channels + channel, tl.floor(w / scale + 0.5).to(tl.int8), mask=mask)


def channel_quantise(w):
    assert w.is_contiguous()
    rows, channels = w.shape
    q = torch.empty((rows, channels), dtype=torch.int8, device=w.device)
    scales = torch.empty(channels, dtype=torch.float32, device=w.device)
    COLS = 32
    grid = (triton.cdiv(channels, COLS),)
    _channel_quantise[grid](w, q, scales, rows, channels, BLOCK=128, COLS=COLS, num_warps=8)
    return q, scales
