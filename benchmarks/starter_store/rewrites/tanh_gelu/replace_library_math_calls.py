"""cheaper_math: Multiply out the small integer power, and write the shifted hyperbolic tangent as the sigmoid that it
equals. A few instructions replace two long library routines, so the kernel waits for memory and no longer for
arithmetic."""

import triton
import triton.language as tl


@triton.jit
def _gelu(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    inner = 0.7978845608028654 * (x + 0.044715 * x * x * x)  # the factor is sqrt(2 / pi)
    tl.store(y_ptr + offsets, x * tl.sigmoid(2 * inner), mask=mask)
