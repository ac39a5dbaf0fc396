import torch

target = flash_attn_triton  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(batch=4, heads=16, length=2048)]


def inputs(batch, heads, length):
    return (*(torch.randn(batch, heads, length, 64, dtype=torch.float16) for _ in range(3)), True, 0.125)


def reference(q, k, v, causal, sm_scale):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)
