"""Captured calls, kept so that any job can build them again, with other values or at other sizes."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from teco.records.calls import Call, TensorMeta
from teco.records.workload import Case
from teco.worker.operators import unwatched
from teco.worker.signatures import Arguments, map_leaves, tensor_meta

_MAX_KEPT_ELEMENTS = 2**22
_DRAW_CHUNK = 2**24


@dataclass(eq=False)
class _Tensor:
    meta: TensorMeta
    values: torch.Tensor  # all of them, or a flat sample
    whole: bool


@dataclass(frozen=True)
class _Named:
    """An object of the kernel file, such as an activation. A candidate is given its own."""

    name: str


def size_variables(call: Call) -> dict[str, int]:
    """Dimensions of equal length are taken to be one size, named after the first."""
    names: dict[int, str] = {}
    tensors = call.tensors()
    fenceposts = _fenceposts(tensors.values())
    for path, meta in tensors.items():
        for axis, size in enumerate(meta.shape):
            if size > 1 and size not in fenceposts:
                names.setdefault(size, f"{path}.shape[{axis}]")
    return {name: size for size, name in names.items()}


def _fenceposts(tensors: Collection[TensorMeta]) -> set[int]:
    """The lengths of offset tables, which have one entry more than there are rows."""
    tables = [meta for meta in tensors if meta.dtype in ("int32", "int64") and len(meta.shape) == 1]
    others = {size for meta in tensors if meta not in tables for size in meta.shape}
    lengths = {meta.shape[0] for meta in tables}
    return {size for size in lengths - others if size > 2 and size - 1 in others | lengths}


def save_recipe(
    folder: Path,
    case: Case,
    arguments: Arguments,
    namespace: Mapping[str, Any],
    sample_of: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    tensors: dict[int, _Tensor] = {}

    def freeze(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in tensors:
                whole = not value.is_meta and (value.numel() <= _MAX_KEPT_ELEMENTS or not value.is_floating_point())
                kept = value.detach() if whole else sample_of(value)
                tensors[id(value)] = _Tensor(tensor_meta(value), kept.cpu().clone(), whole)
            return tensors[id(value)]
        name = next((name for name, known in namespace.items() if known is value and callable(value)), None)
        return value if name is None else _Named(name)

    with unwatched():
        frozen = map_leaves((arguments.args, arguments.kwargs), freeze)
        torch.save((case.sizes, frozen), _path(folder, case))


def build_recipe(folder: Path, case: Case, *, fresh_values: bool) -> Arguments:
    with unwatched():
        sizes, frozen = torch.load(_path(folder, case), weights_only=False)
    resized = {old: case.sizes[name] for name, old in sizes.items() if case.sizes[name] != old}
    recipes: list[_Tensor] = []
    map_leaves(frozen, lambda leaf: recipes.append(leaf) if isinstance(leaf, _Tensor) else None)
    fenceposts = _fenceposts([recipe.meta for recipe in recipes]) - set(sizes.values())
    resized |= {size: resized[size - 1] + 1 for size in fenceposts if size - 1 in resized}
    integers = {key: value for recipe in recipes for key, value in _derived_integers(recipe.meta, resized).items()}
    integers |= {size: resized.get(size, size) for size in sizes.values()}
    built = {recipe: _build(recipe, sorted(sizes.values()), resized, fresh_values) for recipe in dict.fromkeys(recipes)}

    def thaw(value: Any) -> Any:
        if isinstance(value, _Tensor):
            return built[value]
        if isinstance(value, _Named):
            return getattr(sys.modules["teco_subject"], value.name)
        return integers.get(value, value) if type(value) is int and value > 1 else value

    return Arguments(*map_leaves(frozen, thaw))


def _path(folder: Path, case: Case) -> Path:
    return folder / f"{case.group}-{case.index}.pt"


def _layout(meta: TensorMeta, resized: Mapping[int, int]) -> tuple[list[int], list[int]]:
    """The new shape, and strides in the old order with the old gaps."""
    shape = [resized.get(size, size) for size in meta.shape]
    strides = list(meta.strides)
    old_extent = new_extent = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (meta.strides[axis], meta.shape[axis])):
        if meta.strides[axis]:
            strides[axis] = -(-meta.strides[axis] * new_extent // old_extent)
            old_extent = max(1, meta.strides[axis] * meta.shape[axis])
            new_extent = max(1, strides[axis] * shape[axis])
    return shape, strides


def _derived_integers(meta: TensorMeta, resized: Mapping[int, int]) -> dict[int, int]:
    """What becomes of an argument that equals a stride or an element count."""
    shape, strides = _layout(meta, resized)
    return dict(zip(meta.strides, strides, strict=True)) | {meta.numel: math.prod(shape)}


def _build(recipe: _Tensor, sizes: list[int], resized: Mapping[int, int], fresh_values: bool) -> torch.Tensor:
    shape, strides = _layout(recipe.meta, resized)
    offset = 0 if recipe.meta.aligned else 1
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.zeros(offset + extent * all(shape), dtype=recipe.values.dtype)
    tensor = storage.as_strided(shape, strides, offset)
    with unwatched():
        if not storage.is_meta and tensor.numel():
            floating = tensor.is_floating_point()
            if recipe.whole and not (floating and (fresh_values or resized)):
                _copy(tensor, _fitted(recipe.values, shape, sizes, resized).to(tensor.device))
            else:
                pool = recipe.values.reshape(-1).to(storage.device)
                for chunk in storage.split(_DRAW_CHUNK):
                    chunk.copy_(pool[torch.randint(len(pool), chunk.shape, device=storage.device)])
    return tensor.detach().requires_grad_(recipe.meta.requires_grad)


def _fitted(values: torch.Tensor, shape: list[int], sizes: list[int], resized: Mapping[int, int]) -> torch.Tensor:
    """Integers are lengths or indices, so they follow the smallest size that bounds them."""
    given = values
    if shape != list(values.shape) and _are_boundaries(values, sizes):
        values = values[torch.linspace(0, len(values) - 1, shape[0]).round().long()]
    for axis, size in enumerate(shape):
        if size != values.shape[axis]:
            values = values.index_select(axis, torch.arange(size) % values.shape[axis])
    if resized and values.dtype in (torch.int32, torch.int64):
        largest = int(values.max())
        bound = next((size for size in sizes if size >= largest), 0)
        if bound in resized:
            new = resized[bound]
            if largest == bound or largest >= new:  # in proportion, so that starts and lengths still fit together
                values = torch.where(values < 0, values, (values.long() * new // bound).to(values.dtype))
            if largest == bound:
                return values
            if values.numel() <= new and values.min() >= 0 and not _distinct(values) and _distinct(given):
                # A repeated index would make a sound scatter race.
                return values.reshape(-1).argsort(stable=True).argsort().view(shape).to(values.dtype)
    return values


def _are_boundaries(values: torch.Tensor, sizes: list[int]) -> bool:
    """Offsets that rise from 0 to a size, and must go on covering all of it."""
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64):
        return False
    return int(values[0]) == 0 and int(values[-1]) in sizes and bool((values.diff() >= 0).all())


def _distinct(values: torch.Tensor) -> bool:
    return bool(values.unique().numel() == values.numel())


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[index].copy_(values[index])
