"""Llama 3 8B's heads on a cache with pages of 16 tokens: two batches that decode, and two of prompts."""

import torch

target = unified_attention  # noqa: F821 - a spec sees the kernel file's names
cases = [
    dict(seqs=1, new=1, cached=2048),
    dict(seqs=64, new=1, cached=2048),
    dict(seqs=1, new=1024, cached=16),
    dict(seqs=4, new=4096, cached=16),
]
HEADS, KV_HEADS, HEAD_SIZE, PAGE = 32, 8, 128, 16


def inputs(seqs, new, cached):
    length = cached + new
    pages = -(-length // PAGE)
    q = torch.randn(seqs * new, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    k, v = (torch.randn(seqs * pages, PAGE, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16) for _ in range(2))
    return dict(
        q=q,
        k=k,
        v=v,
        out=torch.empty_like(q),
        cu_seqlens_q=torch.arange(seqs + 1, dtype=torch.int32) * new,
        max_seqlen_q=new,
        seqused_k=torch.full((seqs,), length, dtype=torch.int32),
        max_seqlen_k=length,
        softmax_scale=HEAD_SIZE**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=torch.randperm(seqs * pages).to(torch.int32).view(seqs, pages),
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
