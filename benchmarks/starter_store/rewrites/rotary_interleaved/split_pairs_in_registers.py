"""coalescing: Load interleaved pairs as one contiguous run, separate them in registers with tl.split, and put them
together again with tl.join for one contiguous store. Wide accesses replace narrow strided ones that each used half of
every sector."""

import triton
import triton.language as tl


@triton.jit
def _rotary(x_ptr, cos_ptr, sin_ptr, y_ptr, heads, pairs, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    pair = tl.arange(0, BLOCK)
    cos = tl.load(cos_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)
    sin = tl.load(sin_ptr + token * pairs + pair, mask=pair < pairs, other=0.0)

    cols = tl.arange(0, 2 * BLOCK)
    offsets = (token * heads + head) * pairs * 2 + cols
    mask = cols < pairs * 2
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(x, [BLOCK, 2]))
    y = tl.join(even * cos - odd * sin, even * sin + odd * cos)
    tl.store(y_ptr + offsets, tl.reshape(y, [2 * BLOCK]), mask=mask)
