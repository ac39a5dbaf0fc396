"""finer_grid: Steps of a linear recurrence compose associatively, so scan a tile of many steps in each trip and carry
only its last state. The threads now spread over time as well, which lets narrower channel blocks make more programs,
and one wait for memory serves many steps."""

import torch
import triton
import triton.language as tl


@triton.jit
def _compose(gate_a, x_a, gate_b, x_b):
    return gate_a * gate_b, gate_b * x_a + x_b


@triton.jit
def _gated_scan(gate_ptr, x_ptr, h_ptr, steps, channels, STEPS: tl.constexpr, BLOCK: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    within = tl.arange(0, STEPS)[:, None]

    state = tl.zeros([1, BLOCK], tl.float32)
    for start in range(0, steps, STEPS):
        step = start + within
        offsets = (batch * steps + step) * channels + cols
        mask = (step < steps) & (cols < channels)
        gate = tl.load(gate_ptr + offsets, mask=mask, other=1.0).to(tl.float32)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        decay, added = tl.associative_scan((gate, x), 0, _compose)
        h = decay * state + added
        tl.store(h_ptr + offsets, h, mask=mask)
        state = tl.sum(tl.where(within == STEPS - 1, h, 0.0), axis=0, keep_dims=True)


def gated_scan(gate, x):
    assert gate.is_contiguous() and x.is_contiguous() and gate.shape == x.shape
    batch, steps, channels = x.shape
    h = torch.empty_like(x)
    BLOCK = 32
    _gated_scan[(batch, triton.cdiv(channels, BLOCK))](gate, x, h, steps, channels, STEPS=32, BLOCK=BLOCK, num_warps=4)
    return h
