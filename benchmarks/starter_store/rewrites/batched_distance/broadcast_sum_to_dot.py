"""tensor_cores: A broadcast product that is summed over the shared axis is a matrix product, so write it as a dot.
The tensor cores multiply the half-precision inputs exactly and accumulate in float32, with no three-dimensional tile
in registers.
"""

import triton
import triton.language as tl


@triton.jit
def _cosine_distance(
    x_ptr, y_ptr, out_ptr, M, N, D,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptr += (item * M + rows) * D
    y_ptr += (item * N + cols[:, None]) * D
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, D, BLOCK_D):
        dims = start + tl.arange(0, BLOCK_D)[None, :]
        x = tl.load(x_ptr + dims, mask=(rows < M) & (dims < D), other=0.0)
        y = tl.load(y_ptr + dims, mask=(cols[:, None] < N) & (dims < D), other=0.0)
        acc = tl.dot(x, tl.trans(y), acc)
    tl.store(out_ptr + (item * M + rows) * N + cols[None, :], 1 - acc, mask=(rows < M) & (cols[None, :] < N))
