"""Builds the arguments of a call, and varies their values and layouts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from teco.records.jobs.probe import COTANGENT, Inputs, Layout, Values
from teco.records.jobs.protocol import InputSource
from teco.worker.device import Device
from teco.worker.inputs.arguments import Arguments, bind, named_values, storage_key, tensors_in
from teco.worker.inputs.changing import with_changes
from teco.worker.inputs.planting import plant
from teco.worker.inputs.targets import LoadedTarget
from teco.worker.jobs.spec import build_from_spec
from teco.worker.loading import load_spec
from teco.worker.tracing.operators import storage_bytes, unwatched

_VALUE_CHANGES: dict[Values, Callable[[torch.Tensor], torch.Tensor]] = {
    "large": lambda x: x * 64,
    "tiny": lambda x: x / 1024,
    "offset": lambda x: x + 512,
    "negative": lambda x: -x.abs() - 128,
    "signed": lambda x: x * _signs(x),
    "near_one": lambda x: 1 - x.abs().clamp(max=1) / 256,
}
_CHANGE_CHUNK = 2**24  # a change makes several float32 copies, which a timed case has no room for


class InputBuilder:
    """Calls the spec's `inputs`, and varies the result as a check asks."""

    def __init__(self, source: InputSource, device: Device) -> None:
        self._source = source
        self._device = device
        with device.running(contents=True):
            self.spec = load_spec(source)

    def build(self, inputs: Inputs, loaded: LoadedTarget) -> Arguments:
        function = loaded.function
        torch.manual_seed(inputs.seed)
        with self._device.as_default():
            arguments = build_from_spec(self.spec, inputs.case, self._source.target)
        arguments = loaded.adopt(arguments)
        if inputs.case.changes:
            arguments = with_changes(function, arguments, inputs.case.changes)
        _vary_constant_state(named_values(function, arguments))
        if inputs.option:
            arguments = with_other_option(function, arguments, inputs.option)
        floats = float_tensors(function, arguments)
        for tensor in {storage_key(tensor): tensor for tensor in floats.values()}.values():
            if inputs.values in _VALUE_CHANGES:
                _change_storage(tensor, _VALUE_CHANGES[inputs.values])
        tensors = tensors_in(named_values(function, arguments)) if inputs.only else floats
        chosen = {id(tensor): tensor for path, tensor in tensors.items() if inputs.only in ("", path)}
        arguments = arguments.replace({key: _with_layout(tensor, inputs) for key, tensor in chosen.items()})
        if inputs.perturbation:
            for tensor in float_tensors(function, arguments).values():
                _perturb(tensor, inputs.perturbation)
        for planted in inputs.plants:  # last, since a sentinel that is off by a rounding is none
            values = named_values(function, arguments)
            plant(planted, tensors_in(values), [value for value in values.values() if type(value) is int])
        return arguments


def float_tensors(function: Any, arguments: Arguments) -> dict[str, torch.Tensor]:
    tensors = tensors_in(named_values(function, arguments))
    return {path: tensor for path, tensor in tensors.items() if tensor.is_floating_point()}


def with_other_option(function: Any, arguments: Arguments, name: str) -> Arguments:
    return with_option(function, arguments, name, _other_value(named_values(function, arguments)[name]))


def _other_value(value: float) -> float:
    if type(value) is int:
        return value + 1
    # A small constant, such as an epsilon, only shows once it is large.
    return (not value) if isinstance(value, bool) else value * 0.75 if abs(value) > 0.01 else 0.25


def with_option(function: Any, arguments: Arguments, name: str, value: bool | float) -> Arguments:
    """A module's attribute is set in place, so that whatever the module remembers of earlier calls stays."""
    owner, _, attribute = name.rpartition(".")
    if owner:
        module = named_values(function, arguments)[owner]
        for each in module.modules() if attribute == "training" else [module]:
            setattr(each, attribute, value)
        return arguments
    bound = bind(function, arguments)
    bound.apply_defaults()
    bound.arguments[name] = value
    return Arguments(bound.args, bound.kwargs)


def cotangents_for(outputs: Sequence[torch.Tensor], inputs: Inputs) -> list[torch.Tensor]:
    """Random output gradients: constant ones would hide a backward pass that ignores them."""
    torch.manual_seed(inputs.seed + 1)
    # Exact in every float format, so that a float64 reference gets the very same values.
    drawn = [torch.randn(out.shape, device=out.device).bfloat16().to(out.dtype) for out in outputs]
    if inputs.only in ("", COTANGENT):
        drawn = [_with_layout(tensor, inputs) for tensor in drawn]
    if inputs.perturbation:
        for tensor in drawn:
            _perturb(tensor, inputs.perturbation)
    return drawn


def _vary_constant_state(values: Mapping[str, Any]) -> None:
    """A new module's weights are often ones, zeros or uninitialised, and code that ignores them would be right."""
    modules = [value for value in values.values() if isinstance(value, torch.nn.Module)]
    state = {id(tensor): tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}
    with unwatched():
        for tensor in state.values():
            if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
                elements = storage_bytes(tensor).view(-1, tensor.element_size())
                if not bool((elements == elements[0]).all()):
                    continue
                # Zeros have no scale, and uninitialised memory holds a poison byte that differs between runs.
                if bool((elements[0] == elements[0, 0]).all()) or not abs(tensor[(0,) * tensor.dim()].item()) < 1e15:
                    _change_storage(tensor, lambda x: torch.rand_like(x) - 0.5)
                else:
                    _change_storage(tensor, lambda x: x * (torch.rand_like(x) + 0.5))


def _with_layout(tensor: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    if tensor.dim() == 0 or (inputs.layout == "given" and inputs.values != "repeated"):
        return tensor
    values = tensor.detach()
    if inputs.values == "repeated" and tensor.dim() > 1:
        values = values[:1].expand(values.shape)
    view = values if inputs.layout == "expanded" else _empty_view(values, inputs.layout).copy_(values)
    return view.detach().requires_grad_(tensor.requires_grad)


def _empty_view(like: torch.Tensor, layout: Layout) -> torch.Tensor:
    *leading, last = like.shape
    if layout == "transposed" and leading and like.is_contiguous():
        return like.new_empty((*leading[:-1], last, leading[-1])).transpose(-1, -2)
    if layout == "sliced":
        return like.new_empty((*leading, 2 * last))[..., ::2]
    if layout == "padded":
        return like.new_empty((*leading, last + 16))[..., :last]
    if layout == "unaligned":
        return like.new_empty(like.numel() + 1)[1:].view(like.shape)
    if layout == "swapped" and len(leading) > 1:
        return like.new_empty((*leading[:-2], leading[-1], leading[-2], last)).transpose(-2, -3)
    return like.new_empty(like.shape)


def _perturb(tensor: torch.Tensor, size: float) -> None:
    """Moves half of the values by `size`, or by one unit in their last place if that is more."""
    step = max(size, torch.finfo(tensor.dtype).eps * 0.75)

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if bool((x == x.round()).all()) and bool((x.abs() < 64).all()):  # flags and counts, kept as floats
            return x
        return x * (1 + step * _signs(x) * (torch.rand_like(x) < 0.5))

    _change_storage(tensor, nudge)


def _change_storage(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Changes the values in place through the storage, which keeps strides and aliasing."""
    with unwatched():
        if not tensor.is_meta:
            for chunk in tensor.new_empty(0).set_(tensor.untyped_storage()).split(_CHANGE_CHUNK):
                chunk.copy_(change(chunk if chunk.dtype == torch.float64 else chunk.float()))


def _signs(like: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(like) < 0.5) * 2.0 - 1.0
