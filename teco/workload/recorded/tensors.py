"""Writes the code that builds a tensor like the recorded ones, at any size."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from teco.records.jobs.recording import RecordedTensor
from teco.workload.recorded.sizes import Column, Sizes

Integers = npt.NDArray[np.int64]

_INDEX_TYPES = ("int32", "int64")
_DRAWN_DIRECTLY = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_MIN_SAMPLE = 16  # fewer values may all be positive by chance


def is_integer(tensor: RecordedTensor) -> bool:
    return "float" not in tensor.dtype and "complex" not in tensor.dtype


def floats(seen: Sequence[RecordedTensor], extents: Sequence[str]) -> str:
    """The code for random floats with the sign and scale that were seen. Constants would hide mistakes."""
    first, dtype = seen[0], f"torch.{seen[0].dtype}"
    shape = ", ".join(extents) or "()"
    direct = first.dtype in _DRAWN_DIRECTLY
    normal, uniform = (f"torch.{name}({shape}{f', dtype={dtype}' * direct})" for name in ("randn", "rand"))
    low, high = min(item.low or 0 for item in seen), max(item.high or 0 for item in seen)
    if low == high == 0:
        text = normal
    elif low == high or (math.prod(first.shape) == 1 and low * high > 0):
        text = f"({uniform} + 0.5) * {first.mean:.2g}"
    elif low * high > 0 or (low * high == 0 and math.prod(first.shape) >= _MIN_SAMPLE):
        near, far = sorted((low, high), key=abs)
        text = _scaled(uniform, far - near, near)
    else:
        usual = 0.5 < first.deviation < 2 or first.deviation < 1e-20
        text = _scaled(normal, 1 if usual else first.deviation, first.mean * (abs(first.mean) > first.deviation))
    for value, share in (("-inf", max(i.minus_infinity_share for i in seen)), ("nan", max(i.nan_share for i in seen))):
        text = f'sprinkled({text}, "{value}", {share:.2g})' if share else text
    return text if direct else f"{grouped(text)}.to({dtype})"


def integers(
    seen: Sequence[RecordedTensor], contents: Sequence[Integers], name: str, extents: Sequence[str], sizes: Sizes
) -> str:
    """The code for an integer tensor. `name` is the expression for the key of its recorded contents."""
    shape, dtype = as_tuple(extents), f"torch.{seen[0].dtype}"
    if end := offsets_end(seen, contents, sizes):
        return f"offsets({name}, {extents[0]}, {dtype}, end={end})"
    limits = sizes.limits_of(_highest(seen)) if _may_index(seen) else []
    if not limits:
        return f"recorded({name}, {shape}, {dtype})"
    below = limits[0] if len(limits) == 1 else f"min({', '.join(limits)})"
    helper = "distinct" if all(map(_is_distinct, contents)) else "recorded"
    return f"{helper}({name}, {shape}, {dtype}, below={below})" + ".sort().values" * _is_sorted(seen, contents)


def offsets_end(seen: Sequence[RecordedTensor], contents: Sequence[Integers], sizes: Sizes) -> str | None:
    """The size at which the values end, if they are segment offsets that rise from 0, as `cu_seqlens` does."""
    are_offsets = _may_index(seen) and _is_sorted(seen, contents) and all(each[0] == 0 for each in contents)
    return sizes.find(_highest(seen)) if are_offsets else None


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def grouped(text: str) -> str:
    """The expression, in parentheses if a method call or a subscript after it needs them."""
    return text if text.endswith((")", ".values")) else f"({text})"


def _highest(seen: Sequence[RecordedTensor]) -> Column:
    return tuple(int(item.high or 0) for item in seen)


def _may_index(seen: Sequence[RecordedTensor]) -> bool:
    return seen[0].dtype in _INDEX_TYPES and max(_highest(seen)) > 1


def _is_sorted(seen: Sequence[RecordedTensor], contents: Sequence[Integers]) -> bool:
    return len(seen[0].shape) == 1 and all(len(each) > 1 and (np.diff(each) >= 0).all() for each in contents)


def _is_distinct(values: Integers) -> bool:
    """Whether these look like unique indices, such as slots to write to. Lengths must not count: one would become 0."""
    is_conclusive = values.min() == 0 or len(values) >= _MIN_SAMPLE
    return bool(is_conclusive and values.min() >= 0 and len(np.unique(values)) == len(values))


def _scaled(text: str, factor: float, shift: float) -> str:
    text += f" * {factor:.2g}" if f"{factor:.2g}" != "1" else ""
    return text + (f" {'-' if shift < 0 else '+'} {abs(shift):.2g}" if shift else "")
