"""finer_grid: The columns of the state never mix, so give each program a block of them. Every serial step then
updates a much smaller tile, and a few heads are enough to spread over many SMs.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _recurrent(
    q_ptr, k_ptr, v_ptr, gate_ptr, out_ptr, scale, seq, K: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * seq
    ks = tl.arange(0, K)
    vs = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    state = tl.zeros([K, BLOCK_V], tl.float32)
    for step in range(seq):
        token = first + step
        q = tl.load(q_ptr + token * K + ks).to(tl.float32) * scale
        k = tl.load(k_ptr + token * K + ks).to(tl.float32)
        v = tl.load(v_ptr + token * V + vs, mask=vs < V, other=0.0).to(tl.float32)
        decay = tl.sigmoid(tl.load(gate_ptr + token).to(tl.float32))
        state = state * decay + k[:, None] * v[None, :]
        tl.store(out_ptr + token * V + vs, tl.sum(q[:, None] * state, axis=0), mask=vs < V)


def linear_attention_recurrent(q, k, v, gate):
    assert all(t.is_contiguous() for t in (q, k, v, gate))
    batch, heads, seq, key_dim = q.shape
    value_dim = v.shape[3]
    out = torch.empty_like(v)
    BLOCK_V = 32
    grid = (batch * heads, triton.cdiv(value_dim, BLOCK_V))
    _recurrent[grid](q, k, v, gate, out, key_dim**-0.5, seq, K=key_dim, V=value_dim, BLOCK_V=BLOCK_V, num_warps=4)
    return out
