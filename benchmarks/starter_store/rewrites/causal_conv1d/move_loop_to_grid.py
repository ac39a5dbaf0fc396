"""finer_grid: No trip of the loop over positions depends on another, so give each tile of positions its own program.
A small batch of long sequences then fills the GPU instead of running serially on a few SMs."""

import torch
import triton
import triton.language as tl


@triton.jit
def _causal_conv(
    x_ptr, w_ptr, y_ptr, steps, channels, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr
):
    tiles = tl.cdiv(steps, BLOCK_T)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    start = tl.program_id(0) % tiles * BLOCK_T
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]

    step = start + tl.arange(0, BLOCK_T)[:, None]
    mask = (step < steps) & (cols < channels)
    acc = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for tap in tl.static_range(TAPS):
        source = step - (TAPS - 1 - tap)
        x = tl.load(x_ptr + (batch * steps + source) * channels + cols, mask=mask & (source >= 0), other=0.0)
        w = tl.load(w_ptr + tap * channels + cols, mask=cols < channels, other=0.0)
        acc += x.to(tl.float32) * w.to(tl.float32)
    tl.store(y_ptr + (batch * steps + step) * channels + cols, acc * tl.sigmoid(acc), mask=mask)


def causal_conv1d(x, weight):
    assert x.is_contiguous() and weight.is_contiguous()
    batch, steps, channels = x.shape
    y = torch.empty_like(x)
    BLOCK_T = 16
    BLOCK_C = 128
    grid = (batch * triton.cdiv(steps, BLOCK_T), triton.cdiv(channels, BLOCK_C))
    _causal_conv[grid](x, weight, y, steps, channels, TAPS=len(weight), BLOCK_T=BLOCK_T, BLOCK_C=BLOCK_C, num_warps=4)
    return y
