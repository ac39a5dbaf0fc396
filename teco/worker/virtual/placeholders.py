"""Lets a whole program run on the virtual GPU: small tensors are computed, and the others are placeholders.

A placeholder is a CPU tensor whose memory nobody writes, so it costs nothing. A tensor on the meta device would not do,
as it cannot meet a computed one in autograd, be printed, or give its address.
"""

import math
import mmap
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from teco.worker import interpreter
from teco.worker.inputs.arguments import map_leaves
from teco.worker.tracing.operator_costs import (
    ALLOCATORS,
    device_work,
    distinct_bytes,
    operator_name,
    read_operands,
    tensors_among,
)
from teco.worker.tracing.operators import CustomOpInliningMode
from teco.worker.virtual.meta_tensors import run_for_real, run_on_meta

_MAX_FLOATS = 2**21  # in a tensor that is computed
_MAX_INTEGERS = 2**23
_MAX_FLOPS = 2e8
_MAX_DRAWN = 2**25  # elements that are made up, to choose indices from
_SAMPLE_SIZE = 4096
_TINY = 1e-9
_MAP_NORESERVE = 0x4000
_INDEX_OPS = {"topk", "argmax", "argmin", "multinomial"}  # later calls use their indices, so they must be valid
_INDEXING = {"__getitem__", "__setitem__"}
_ON_SCALARS = {"item", "bool", "int", "float", "index", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "rshift"}
_ON_SCALARS |= {"add", "sub", "mul", "div", "floordiv", "remainder", "neg", "abs", "exp"}


class Placeholders(CustomOpInliningMode):
    """A dispatch mode that computes small operators, and gives a placeholder for each large or unknown result."""

    def __init__(self) -> None:
        super().__init__()
        # By storage: values like those that it would hold. Empty if they depend on a launch that was skipped.
        self._samples: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()

    def sample_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None for a tensor that was computed."""
        return self._samples.get(tensor.untyped_storage()) if _is_plain(tensor) else None

    def mark_unknown(self, tensor: torch.Tensor) -> None:
        self._samples[tensor.untyped_storage()] = torch.empty(0)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, name = tensors_among(args, kwargs), operator_name(operator)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if is_view or name == "_local_scalar_dense" or not all(map(_is_plain, tensors)):
            return operator(*args, **kwargs)
        needed = tensors if operator._schema.is_mutable else read_operands(operator, args, kwargs)
        is_known = all(self.sample_of(tensor) is None for tensor in needed)
        if name in ("equal", "allclose"):
            return not is_known or operator(*args, **kwargs)  # a test goes on to its next call
        if is_known and _is_surely_small(tensors, args):
            return run_for_real(operator, args, kwargs)
        try:
            meta_result = run_on_meta(operator, args, kwargs)
        except (RuntimeError, interpreter.UnsupportedKernel):  # its shape depends on values, or the real call fails too
            return self._marked(operator(*args, **kwargs), None if is_known else torch.empty(0))
        outputs = tensors_among(meta_result)
        if is_known and all(map(_is_small, outputs)) and _flops(operator, args, kwargs, meta_result) <= _MAX_FLOPS:
            return run_for_real(operator, args, kwargs)
        if name in _INDEX_OPS and self._can_draw(needed, outputs) and not operator._schema.is_mutable:
            drawn_args, drawn_kwargs = map_leaves((args, kwargs), self._drawn)
            return operator(*drawn_args, **drawn_kwargs)
        sample = self._next_sample(operator, args, kwargs)
        if operator._schema.is_mutable:
            written = kwargs.get("out", args[0])
            self._marked(written, sample)
            return written if outputs else None
        if len(outputs) == 1 and meta_result is outputs[0] and meta_result.numel() == 1:
            return torch.full(meta_result.shape, _likely_value(name, meta_result, sample), dtype=meta_result.dtype)
        return self._marked(map_leaves(meta_result, _placeholder_like), sample)

    def _marked(self, result: Any, sample: torch.Tensor | None) -> Any:
        for tensor in tensors_among(result) if sample is not None else ():
            storage, old = tensor.untyped_storage(), self.sample_of(tensor)
            is_partial = distinct_bytes(tensor) < storage.nbytes()
            if not (is_partial and old is not None and len(old.float().unique()) > 1):
                self._samples[storage] = sample
        return result

    def _can_draw(self, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        samples = [sample for tensor in operands if (sample := self.sample_of(tensor)) is not None]
        fits = all(map(_is_small, outputs)) and all(tensor.numel() <= _MAX_DRAWN for tensor in operands)
        return fits and all(map(len, samples))

    def _drawn(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or (sample := self.sample_of(value)) is None:
            return value
        return sample.to(value.dtype)[torch.randint(len(sample), value.shape)]

    def _next_sample(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """The operator's own effect on its operands' samples, where it works element by element."""
        name, operands = operator_name(operator), read_operands(operator, args, kwargs)
        samples = [self._some_values(tensor) for tensor in operands]
        if name in ALLOCATORS or not all(map(len, samples)):
            return torch.empty(0)
        if operands and torch.Tag.pointwise not in operator.tags and name != "_to_copy":
            return samples[0]
        if name == "arange":
            bounds = (0, args[0]) if len(args) == 1 else args[:2]
            return torch.linspace(bounds[0], bounds[1] - 1, _SAMPLE_SIZE, dtype=torch.float64)

        def shrink(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                values = self._some_values(value)
                return values.clone() if len(values) else value.new_zeros(_SAMPLE_SIZE)
            return [_SAMPLE_SIZE] if isinstance(value, list) else value

        try:
            options = {key: value for key, value in kwargs.items() if key not in ("device", "memory_format")}
            return operator(*map(shrink, args), **{key: shrink(value) for key, value in options.items()}).reshape(-1)
        except (RuntimeError, TypeError, AttributeError):
            return torch.empty(0)

    def _some_values(self, tensor: torch.Tensor) -> torch.Tensor:
        values = self.sample_of(tensor)
        values = tensor.detach().reshape(-1) if values is None else values.to(tensor.dtype)
        return values[torch.randint(len(values), (_SAMPLE_SIZE,))] if len(values) else values


class ScalarShortcut(TorchFunctionMode):  # type: ignore[misc]
    """A fast path for indexing and scalar arithmetic, past the other modes, which cost ten times the work itself.

    A test's reference is often written with a loop over every element.
    """

    def __init__(self, placeholders: Placeholders) -> None:
        super().__init__()
        self._sample_of = placeholders.sample_of

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not kwargs and (name in _INDEXING or name.strip("_") in _ON_SCALARS):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                if self._is_trivial(name, args):
                    return function(*args)
        return function(*args, **kwargs or {})

    def _is_trivial(self, name: str, args: tuple[Any, ...]) -> bool:
        if name == "item":
            return True
        if name not in _INDEXING:
            return all(map(self._is_scalar, args))
        index = args[1] if type(args[1]) is tuple else args[1:2]
        if not all(type(item) is slice or self._is_scalar(item) for item in index):
            return False
        return name == "__getitem__" or (self._is_scalar(args[2]) and self._sample_of(args[0]) is None)

    def _is_scalar(self, value: Any) -> bool:
        if type(value) is torch.Tensor:
            return value.dim() == 0 and self._sample_of(value) is None
        return type(value) in (int, float, bool)


def _is_plain(tensor: torch.Tensor) -> bool:
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not own_dispatch and tensor.device.type == "cpu" and tensor.layout == torch.strided


def _is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_INTEGERS))


def _is_surely_small(tensors: list[torch.Tensor], args: tuple[Any, ...]) -> bool:
    """Spares the many tiny operators of a reference written with loops a slow run on the meta device."""
    takes_shape = any(isinstance(value, list) and value and isinstance(value[0], int) for value in args)
    return bool(tensors) and not takes_shape and math.prod(tensor.numel() for tensor in tensors) <= _MAX_FLOATS


def _flops(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta_result: Any) -> float:
    work = device_work(operator, args, kwargs, meta_result)
    return work.flops if work else 0.0


def _likely_value(name: str, like: torch.Tensor, sample: torch.Tensor) -> float:
    """For a reduction to one number. If it depends on a skipped launch, the value lets a test's assertion pass."""
    if like.dtype == torch.bool:
        return name != "any"
    return float(sample.double().abs().max()) if len(sample) else _TINY * like.is_floating_point()


def _placeholder_like(meta: Any) -> Any:
    if not isinstance(meta, torch.Tensor):
        return meta
    if _is_small(meta):
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype).zero_()
    # Without MAP_NORESERVE, Linux would refuse to promise more memory than the machine has.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = torch.frombuffer(mmap.mmap(-1, meta.untyped_storage().nbytes(), flags), dtype=torch.uint8)
    return torch.empty(0, dtype=meta.dtype).set_(memory.untyped_storage(), 0, meta.shape, meta.stride())
