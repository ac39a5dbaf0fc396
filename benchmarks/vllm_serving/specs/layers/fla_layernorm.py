import torch

target = layer_norm_fwd  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=n, cols=128) for n in (32, 8192, 524288)]


def inputs(rows, cols):
    return dict(
        x=torch.randn(rows, cols, dtype=torch.bfloat16),
        weight=torch.randn(cols, dtype=torch.bfloat16),
        z=torch.randn(rows, cols, dtype=torch.bfloat16),
        is_rms_norm=True,
    )
