"""The linear recurrence h[t] = gate[t] * h[t - 1] + x[t] of a gated recurrent layer."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gated_scan(gate_ptr, x_ptr, h_ptr, steps, channels, BLOCK: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)

    state = tl.zeros([BLOCK], tl.float32)
    for step in range(steps):
        offsets = (batch * steps + step) * channels + cols
        mask = cols < channels
        gate = tl.load(gate_ptr + offsets, mask=mask, other=1.0).to(tl.float32)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        state = gate * state + x
        tl.store(h_ptr + offsets, state, mask=mask)


def gated_scan(gate, x):
    assert gate.is_contiguous() and x.is_contiguous() and gate.shape == x.shape
    batch, steps, channels = x.shape
    h = torch.empty_like(x)
    BLOCK = 128
    _gated_scan[(batch, triton.cdiv(channels, BLOCK))](gate, x, h, steps, channels, BLOCK=BLOCK, num_warps=2)
    return h


target = gated_scan
cases = [
    dict(batch=1, steps=8192, channels=2560),
    dict(batch=8, steps=2048, channels=1024),
    dict(batch=64, steps=256, channels=2048),
]


def inputs(batch, steps, channels):
    gate = torch.sigmoid(torch.randn(batch, steps, channels) + 2).to(torch.bfloat16)
    return gate, torch.randn(batch, steps, channels, dtype=torch.bfloat16)
