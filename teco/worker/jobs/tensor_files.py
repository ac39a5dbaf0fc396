"""Tensors as raw bytes on disk: how results get from the process that made them to the one that compares."""

import hashlib
from pathlib import Path

import torch

from teco.records.jobs.probe import Effect

MAX_STORED_ELEMENTS = 2**22
_WINDOW = 2**16


def write_tensor(tensor: torch.Tensor, path: Path) -> tuple[tuple[int, ...], str]:
    """The shape that was stored, and a digest."""
    values = tensor.detach().resolve_conj().contiguous()
    if values.numel() > MAX_STORED_ELEMENTS:
        values = _sampled(values)
    data = values.reshape(-1).as_strided([values.numel()], [1]).view(torch.uint8).cpu().numpy().tobytes()
    path.write_bytes(data)
    return tuple(values.shape), hashlib.blake2b(data, digest_size=8).hexdigest()


def read_tensor(effect: Effect) -> torch.Tensor:
    assert effect.tensor is not None
    data, dtype = bytearray(Path(effect.file).read_bytes()), getattr(torch, effect.tensor.dtype)
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(effect.stored_shape)


def _sampled(values: torch.Tensor) -> torch.Tensor:
    """Evenly spaced rows, or windows of very long ones, always with the first and the last."""
    width = min(values.shape[-1], _WINDOW)
    count, windows = MAX_STORED_ELEMENTS // width, values.numel() // width
    flat = values.view(-1)
    chosen = torch.arange(count, device=values.device) * (windows - 1) // (count - 1)
    sample = flat[: windows * width].view(windows, width).index_select(0, chosen)
    sample[-1] = flat[-width:]
    return sample
