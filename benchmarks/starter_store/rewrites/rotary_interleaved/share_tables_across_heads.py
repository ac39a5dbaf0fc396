"""rows_per_program: Rotate a tile of one token's heads in each program. The cosines and sines are loaded once and
broadcast over the tile, and far fewer programs have to start."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rotary(x_ptr, cos_ptr, sin_ptr, y_ptr, heads, pairs, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cos_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)
    sin = tl.load(sin_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)

    offsets = (token * heads + head) * pairs * 2 + pair * 2
    mask = (head < heads) & (pair < pairs)
    even = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    odd = tl.load(x_ptr + offsets + 1, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + offsets, even * cos - odd * sin, mask=mask)
    tl.store(y_ptr + offsets + 1, even * sin + odd * cos, mask=mask)


def rotary(x, cos, sin):
    assert x.is_contiguous() and cos.is_contiguous() and sin.is_contiguous()
    tokens, heads, dim = x.shape
    pairs = cos.shape[1]
    assert dim == 2 * pairs
    y = torch.empty_like(x)
    HEADS = 8
    grid = (tokens, triton.cdiv(heads, HEADS))
    _rotary[grid](x, cos, sin, y, heads, pairs, HEADS=HEADS, BLOCK=triton.next_power_of_2(pairs), num_warps=4)
    return y
