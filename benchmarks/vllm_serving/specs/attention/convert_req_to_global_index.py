import torch

target = convert_req_to_global_index  # noqa: F821 - a spec sees the kernel file's names
cases = [dict(tokens=n) for n in (1, 256, 8192)]


def inputs(tokens):
    return (
        torch.randint(0, 4, (tokens,), dtype=torch.int32),
        torch.randint(0, 9999, (4, 128), dtype=torch.int32),
        torch.randint(-1, 8192, (tokens, 2048), dtype=torch.int32),
    )
