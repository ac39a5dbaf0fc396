"""Gives a built call's arguments other metadata: the sizes, dtypes and options that a spec's `inputs` cannot make."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from teco.records.calls import Argument, TensorMeta
from teco.worker.inputs.arguments import Arguments, bind
from teco.worker.tracing.operators import unwatched

_MOST_COPIED = 2**23  # elements; larger calls are only ever run for their addresses
_INTEGER_SCALE = 2**26  # so that code which computes in float32 loses digits
_GOLDEN_RATIO = 1.618034  # the fractions of its multiples lie far apart


def with_changes(function: Any, arguments: Arguments, changes: Sequence[Argument]) -> Arguments:
    by_path = {change.path: change for change in changes}
    bound = bind(function, arguments)
    for name, parameter in bound.signature.parameters.items():
        if name in bound.arguments or name in by_path:
            bound.arguments[name] = _changed(name, bound.arguments.get(name, parameter.default), by_path)
    if bound.kwargs:  # `Function.apply` takes no keywords, so defaults are filled in only when needed
        bound.apply_defaults()
    return Arguments(bound.args, bound.kwargs)


def _changed(path: str, value: Any, changes: Mapping[str, Argument]) -> Any:
    if path in changes:
        return _made(value, changes[path])
    inside = [key[len(path) :] for key in changes if key.startswith((f"{path}.", f"{path}["))]
    if not inside:
        return value
    if isinstance(value, dict):
        return {key: _changed(f"{path}[{key!r}]", item, changes) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_changed(f"{path}[{index}]", item, changes) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_module = isinstance(value, torch.nn.Module)
    value = value if is_module else copy.copy(value)
    for name in {rest[1:].replace("[", ".").partition(".")[0] for rest in inside}:
        item = _changed(f"{path}.{name}", getattr(value, name), changes)
        (setattr if is_module else object.__setattr__)(value, name, item)  # a dataclass may be frozen
    return value


def _made(old: Any, change: Argument) -> Any:
    if change.tensor:
        return _tensor(
            old if isinstance(old, torch.Tensor) else torch.tensor(float(old or 0), device="cuda"), change.tensor
        )
    return getattr(torch, str(change.value).removeprefix("torch.")) if change.kind == "object" else change.value


def _tensor(old: torch.Tensor, meta: TensorMeta) -> torch.Tensor:
    """Floats come from the old values. Integers that are resized become zeros, since they may be indices."""
    offset = int(not meta.aligned)
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(meta.shape, meta.strides, strict=True))
    storage = torch.zeros(span, dtype=getattr(torch, meta.dtype), device=old.device)
    new = storage.as_strided(meta.shape, meta.strides, offset)
    with unwatched():
        has_values = not (old.is_meta or new.is_meta) and old.numel() and span <= _MOST_COPIED
        if has_values and (old.is_floating_point() or old.shape == new.shape):
            values = old.detach().flatten()
            if old.is_floating_point():
                values = values.double() * (1 if new.is_floating_point() else _INTEGER_SCALE)
                values = _continued(values, meta.numel)
            values = values.view(meta.shape)
            distinct = tuple(slice(None if stride else 1) for stride in meta.strides)  # an expanded axis has one
            new[distinct] = values[distinct].to(new.dtype)
    if isinstance(old, torch.nn.Parameter):
        return torch.nn.Parameter(new, meta.requires_grad)
    return new.detach().requires_grad_(meta.requires_grad)


def _continued(values: torch.Tensor, count: int) -> torch.Tensor:
    """No copy equals another, or code that reads only the first of a grown axis would match. Signs and bounds stay."""
    copies = torch.arange(-(-count // len(values)), dtype=values.dtype, device=values.device)
    return torch.outer(1 - (copies * _GOLDEN_RATIO).frac() * 0.75, values).flatten()[:count]
