"""Writes special values into a call's tensors, and describes the elements that a call never reads."""

import base64
import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from teco.records.jobs.probe import POISON_LARGE, POISON_NAN, Pattern, Plant
from teco.worker.tracing.operators import storage_bytes, unwatched


def plant(planted: Plant, tensors: Mapping[str, torch.Tensor], integers: Collection[int] = ()) -> None:
    """One of the call's `integers` may be the longest segment of an offset table, which then gets no longer."""
    with unwatched():
        for tensor in (tensors[path] for path in planted.tensors if path in tensors):
            if tensor.is_meta or not tensor.numel():
                continue
            # Indices in order look like offsets too, but do not end at a size.
            is_table = _may_be_offsets(tensor) and any(int(tensor[-1]) in each.shape for each in tensors.values())
            before = tensor.clone() if is_table and _longest(tensor) in integers else None
            _write(planted, tensor)
            if before is not None and _may_be_offsets(tensor) and _longest(tensor) > _longest(before):
                tensor.copy_(before)


def _longest(offsets: torch.Tensor) -> int:
    return int(offsets.diff().max())


def _write(planted: Plant, tensor: torch.Tensor) -> None:
    """Through the storage's bytes, which keeps strides and aliasing, and works for every dtype."""
    elements = storage_bytes(tensor).view(-1, tensor.element_size())
    if planted.pattern == "unread":
        unread = _unpacked(planted.unread, len(elements))
        elements[unread] = POISON_NAN if tensor.is_floating_point() else POISON_LARGE
        return
    places = torch.arange(len(elements)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    places = places.reshape(places.shape or (1,))
    if planted.pattern == "ties":
        half = places.shape[-1] // 2
        elements[places[..., half : 2 * half]] = elements[places[..., :half]]
    elif planted.pattern == "neighbour":
        elements[places[..., 1:2]] = elements[places[..., :1]]
    elif planted.pattern == "moved":
        counts, flat = elements.view(tensor.dtype), places.reshape(-1)
        counts[flat[1::3]] -= int(planted.value)
        counts[flat[:-1:3]] += int(planted.value)
    else:
        stays_sorted = planted.value >= 0 and _may_be_offsets(tensor)
        elements[_chosen(places, planted.pattern)] = _as_bytes(planted.value, tensor).to(tensor.device)
        if stays_sorted:
            tensor.copy_(tensor.cummax(0).values)


def unevenly(path: str, tensor: torch.Tensor, sizes: Collection[int]) -> Iterator[Plant]:
    """For lengths that are all full, or offsets that are all zero: other values that callers are likely to send."""
    if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 1 and not tensor.is_meta:
        low, high = map(int, tensor.aminmax())
        if low == high > 1 and high * tensor.numel() in sizes:  # counts, whose sum must stay
            yield Plant((path,), "moved", -(-high // 3))
        elif low == high and (high == 0 or high > 1):
            yield Plant((path,), "some", high * 2 // 3 or 1)


def unread_elements(tensor: torch.Tensor, read_bytes: np.ndarray[Any, Any]) -> str:
    """Those of its storage, packed to travel in a probe. Empty if all were read."""
    size = tensor.element_size()
    unread = ~read_bytes[: len(read_bytes) // size * size].reshape(-1, size).any(axis=1)
    return base64.b64encode(zlib.compress(np.packbits(unread).tobytes())).decode() if unread.any() else ""


def _may_be_offsets(tensor: torch.Tensor) -> bool:
    """Callers never send an offset table that is out of order."""
    is_table = tensor.dim() == 1 and len(tensor) > 2 and tensor.dtype in (torch.int32, torch.int64)
    return is_table and bool(tensor[-1] > tensor[0]) and bool((tensor.diff() >= 0).all())


def _unpacked(text: str, count: int) -> torch.Tensor:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return torch.from_numpy(np.unpackbits(packed, count=count).astype(bool))


def _chosen(places: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    flat = places.reshape(-1)
    if pattern == "rows":
        rows = places.flatten(0, -2) if places.dim() > 1 else flat
        return rows[: math.ceil(len(rows) / 3)]
    if pattern == "blocks":
        # Rows keep their last, their first or every other value, so that whole blocks of any size are filled.
        length = max(places.shape)
        longest = max(axis for axis, size in enumerate(places.shape) if size == length)
        rows, kept = places.movedim(longest, -1).reshape(-1, length), min(3, math.ceil(length / 2))
        return torch.cat([part.reshape(-1) for part in (rows[0::3, :-kept], rows[1::3, kept:], rows[2::3, 1::2])])
    return flat[len(flat) // 2 :][:1] if pattern == "one" or len(flat) < 2 else flat[1::3]


def _as_bytes(value: float, like: torch.Tensor) -> torch.Tensor:
    if like.is_floating_point():
        largest = torch.finfo(like.dtype).max
        number = torch.tensor(
            [max(-largest, min(value, largest)) if math.isfinite(value) else value], dtype=torch.float64
        )
    else:
        number = torch.tensor([max(-(2**63), min(int(value), 2**63 - 1))])
    return number.to(like.dtype).view(torch.uint8)
