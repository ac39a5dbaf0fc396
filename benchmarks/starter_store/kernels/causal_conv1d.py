"""Short depthwise causal convolution over time, followed by SiLU, on channels-last data."""

import torch
import triton
import triton.language as tl


@triton.jit
def _causal_conv(
    x_ptr, w_ptr, y_ptr, steps, channels, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr
):
    batch = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]

    for start in range(0, steps, BLOCK_T):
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
    grid = (batch, triton.cdiv(channels, BLOCK_C))
    _causal_conv[grid](x, weight, y, steps, channels, TAPS=len(weight), BLOCK_T=BLOCK_T, BLOCK_C=BLOCK_C, num_warps=4)
    return y


target = causal_conv1d
cases = [
    dict(batch=1, steps=8192, channels=4096),
    dict(batch=4, steps=2048, channels=1536),
    dict(batch=64, steps=128, channels=5120),
]


def inputs(batch, steps, channels):
    return torch.randn(batch, steps, channels, dtype=torch.bfloat16), torch.randn(4, channels, dtype=torch.bfloat16)
