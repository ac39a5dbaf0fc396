"""Inductor's decompositions, and others for operators that it would leave to torch, or whose sizes it would fix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import global_decomposition_table
from torch._inductor.decomposition import select_decomp_table

aten = torch.ops.aten
_Numbers = Sequence[int]


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **select_decomp_table(),
        aten.avg_pool2d.default: _average_pool(2),
        aten.avg_pool3d.default: _average_pool(3),
        aten._adaptive_avg_pool2d.default: _adaptive_pool,
        aten._adaptive_avg_pool3d.default: _adaptive_pool,
        aten.convolution.default: _without_bias,
        aten.mm.default: _with_a_vector,
    }


def replace_max_pools() -> None:
    """These are taken apart before any decomposition sees them."""
    for rank, operator in enumerate((aten.max_pool1d, aten.max_pool2d, aten.max_pool3d), 1):
        for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd):
            operator.default.py_kernels.pop(key, None)
            operator.default.py_impl(key)(_max_pool(rank))


def keep_gradients_on_meta() -> None:
    """Autograd sees a composite operator, such as `nll_loss`, only through its parts. A meta kernel would hide them."""
    keys = torch._C.DispatchKey
    for operator in {each for table in global_decomposition_table.values() for each in table}:
        if keys.Meta in operator.py_kernels and torch._C._dispatch_has_kernel(operator.name()):
            has = operator.has_kernel_for_dispatch_key
            if has(keys.CompositeImplicitAutograd) and not has(keys.Autograd):
                del operator.py_kernels[keys.Meta]
                operator._dispatch_cache.clear()


def _without_bias(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> Any:
    """cuDNN adds it in a pass of its own, and this way it is fused with what follows."""
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (x.dim() - 2))


def _with_a_vector(a: torch.Tensor, b: torch.Tensor) -> Any:
    """One column would fill a sliver of a dot's tile."""
    if type(b.shape[1]) is not int or b.shape[1] != 1:
        return NotImplemented
    return (_widened(a) * _widened(b).t()).sum(1, keepdim=True).to(a.dtype)


def _max_pool(rank: int) -> Callable[..., Any]:
    def pool(
        x: torch.Tensor,
        window: _Numbers,
        stride: _Numbers = (),
        padding: _Numbers = (0,),
        dilation: _Numbers = (1,),
        ceil_mode: bool = False,
    ) -> Any:
        options = [_for_each_axis(each, rank) for each in (window, stride or window, padding, dilation)]
        if not (x.requires_grad or ceil_mode):  # `amax` would share a gradient among ties
            return _windows(x, *options, fill=-math.inf).amax(list(range(-rank, 0)))
        if rank > 1:
            return getattr(aten, f"max_pool{rank}d_with_indices")(x, *options, ceil_mode)[0]
        flat = [[first, *each] for first, each in zip((1, 1, 0, 1), options, strict=True)]
        return aten.max_pool2d_with_indices(x.unsqueeze(-2), *flat, ceil_mode)[0].squeeze(-2)

    return pool


def _average_pool(rank: int) -> Callable[..., Any]:
    def pool(
        x: torch.Tensor,
        window: _Numbers,
        stride: _Numbers = (),
        padding: _Numbers = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        window, stride, padding = (_for_each_axis(each, rank) for each in (window, stride or window, padding))
        if ceil_mode or (any(padding) and not count_include_pad):
            return NotImplemented
        total = _windows(_widened(x), window, stride, padding, [1] * rank, fill=0.0).sum(list(range(-rank, 0)))
        return (total / (divisor_override or math.prod(window))).to(x.dtype)

    return pool


def _adaptive_pool(x: torch.Tensor, sizes: _Numbers) -> Any:
    """Along one axis at a time, over the longest window, with a mask for the shorter ones."""
    pooled = _widened(x)
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        length, outputs = x.shape[axis], torch.arange(size, device=x.device)[:, None]
        starts, ends = outputs * length // size, ((outputs + 1) * length + size - 1) // size
        places = starts + torch.arange(length // size + 2, device=x.device)
        windows = pooled.movedim(axis, -1)[..., torch.minimum(places, ends - 1)]
        pooled = (torch.where(places < ends, windows, 0).sum(-1) / (ends - starts)[:, 0]).movedim(-1, axis)
    return pooled.to(x.dtype).contiguous()


def _windows(
    x: torch.Tensor, window: _Numbers, stride: _Numbers, padding: _Numbers, dilation: _Numbers, *, fill: float
) -> torch.Tensor:
    """With a last axis for each of the window's."""
    if any(padding):
        x = aten.constant_pad_nd(x, [side for each in reversed(padding) for side in (each, each)], fill)
    for size, step, gap in zip(window, stride, dilation, strict=True):
        x = x.unfold(-len(window), gap * (size - 1) + 1, step)[..., ::gap]
    return x


def _for_each_axis(numbers: _Numbers, rank: int) -> list[int]:
    return list(numbers) * (rank // len(numbers))


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
