import torch

target = triton_mx_block_rearrange  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(rows=n, cols=224) for n in (128, 4096, 65536)]


def inputs(rows, cols):
    return (torch.randint(0, 255, (rows, cols), dtype=torch.uint8),)
