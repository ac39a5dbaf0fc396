"""cheaper_math: Each step of the loop lies within one quantisation group, so its scales factor out of the sum. Load
one row of scales and apply it to the dot's result, in place of loading and multiplying a scale for every weight.
"""

import triton
import triton.language as tl


@triton.jit
def _dequant_matmul(
    x_ptr, w_ptr, scales_ptr, out_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tl.static_assert(128 % BLOCK_K == 0)  # a step must not straddle two groups
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        w_mask = (cols[None, :] < N) & (ks[:, None] < K)
        w = tl.load(w_ptr + cols[None, :] * K + ks[:, None], mask=w_mask, other=0)
        scales = tl.load(scales_ptr + (start // 128) * N + cols, mask=cols < N, other=0.0)
        acc += tl.dot(x, w.to(x.dtype)) * scales[None, :]
    tl.store(out_ptr + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))
