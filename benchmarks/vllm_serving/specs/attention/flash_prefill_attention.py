import torch

target = context_attention_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=b, length=n) for b, n in ((8, 512), (1, 8192))]


def inputs(batch, length):
    q, k, v = (torch.randn(batch * length, h, 128, dtype=torch.bfloat16) for h in (32, 8, 8))
    return dict(
        q=q,
        k=k,
        v=v,
        o=torch.empty_like(q),
        b_start_loc=torch.arange(batch, dtype=torch.int32) * length,
        b_seq_len=torch.full((batch,), length, dtype=torch.int32),
        max_input_len=length,
        sliding_window_q=511,
    )
