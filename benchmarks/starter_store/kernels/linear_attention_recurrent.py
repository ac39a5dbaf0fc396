"""Gated linear attention, computed token by token on a state of keys by values."""

import torch
import triton
import triton.language as tl


@triton.jit
def _recurrent(q_ptr, k_ptr, v_ptr, gate_ptr, out_ptr, scale, seq, K: tl.constexpr, V: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * seq
    ks = tl.arange(0, K)
    vs = tl.arange(0, V)
    state = tl.zeros([K, V], tl.float32)
    for step in range(seq):
        token = first + step
        q = tl.load(q_ptr + token * K + ks).to(tl.float32) * scale
        k = tl.load(k_ptr + token * K + ks).to(tl.float32)
        v = tl.load(v_ptr + token * V + vs).to(tl.float32)
        decay = tl.sigmoid(tl.load(gate_ptr + token).to(tl.float32))
        state = state * decay + k[:, None] * v[None, :]
        tl.store(out_ptr + token * V + vs, tl.sum(q[:, None] * state, axis=0))


def linear_attention_recurrent(q, k, v, gate):
    assert all(t.is_contiguous() for t in (q, k, v, gate))
    batch, heads, seq, key_dim = q.shape
    value_dim = v.shape[3]
    out = torch.empty_like(v)
    grid = (batch * heads,)
    _recurrent[grid](q, k, v, gate, out, key_dim**-0.5, seq, K=key_dim, V=value_dim, num_warps=8)
    return out


target = linear_attention_recurrent
cases = [dict(batch=1, heads=4, seq=4096), dict(batch=2, heads=8, seq=1024), dict(batch=32, heads=8, seq=128)]


def inputs(batch, heads, seq):
    q, k = (torch.randn(batch, heads, seq, 128, dtype=torch.bfloat16) for _ in range(2))
    v = torch.randn(batch, heads, seq, 256, dtype=torch.bfloat16)
    return q, k, v, torch.randn(batch, heads, seq) + 3
