"""Intercepts torch's operators: records their work, and fills uninitialised allocations with a poison byte."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from teco.worker.inputs.arguments import dtype_name, storage_key
from teco.worker.interpreter.inspection.rounding import NUDGE_ULPS
from teco.worker.loading import is_user_file
from teco.worker.operator_registry import is_triton_op
from teco.worker.tracing import trace
from teco.worker.tracing.operator_costs import (
    ALLOCATORS,
    device_work,
    distinct_bytes,
    operator_name,
    read_operands,
    tensors_among,
)

_SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive"}
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}
_GUARD_BYTES = 256
_TORCH_NAMESPACES = {"aten", "prim", "prims", "profiler"}
_GPU_KEYS = (
    "CUDA",
    "",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turns off all torch modes and gradients, for the worker's own tensor code."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def registered_overload(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The overload that a call through `torch.ops` picks. None for torch's own operators, and for anything else."""
    if isinstance(function, torch._ops.OpOverload):
        return None if function.namespace in _TORCH_NAMESPACES else function
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    name, overloads = function._qualified_op_name, function.overloads()
    if name.partition("::")[0] in _TORCH_NAMESPACES:
        return None
    return getattr(function, torch._C._jit_resolve_packet(name, *args, **kwargs) if overloads[1:] else overloads[0])


def _has_python_body(operator: Any) -> bool:
    """Whether torch.library has a Python function that does the work of this overload on a GPU."""
    if operator.namespace in _TORCH_NAMESPACES:
        return False
    return any(f"{operator._name.replace('::', '/')}/{key}" in torch.library._impls for key in _GPU_KEYS)


class CustomOpInliningMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that steps into custom ops, so that `run` sees the operators that their functions call.

    It is the function for CUDA that runs, also on the virtual GPU, where torch would pick the CPU's or the fake.
    """

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _has_python_body(operator) and _is_for_gpu(tensors_among(args, kwargs)):
            with self, _hiding_launches(operator):  # torch turns a mode off while the mode handles an operator
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if operator.namespace in _TORCH_NAMESPACES:
            return self.run(operator, args, kwargs)
        with torch._C.DisableTorchFunction():  # CudaFacade would send it here again
            return self.run(operator, args, kwargs)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)


@contextlib.contextmanager
def _hiding_launches(operator: Any) -> Iterator[None]:
    recorded = trace.active()
    first = len(recorded.launches) if recorded else 0
    yield
    if recorded and not is_triton_op(operator):
        recorded.hidden_launches.update(range(first, len(recorded.launches)))


def _is_for_gpu(tensors: list[torch.Tensor]) -> bool:
    return not tensors or any(tensor.is_cuda or tensor.is_meta for tensor in tensors)


class InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Makes PyTorch code its own reference: a cast to a 16- or 32-bit float, or a new tensor of one, gives float64."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs["dtype"] = torch.float64
        result = operator(*args, **kwargs)
        is_new = isinstance(result, torch.Tensor) and not operator._schema.returns[0].alias_info
        return result.double() if is_new and result.dtype in _NARROW_FLOATS else result


class OperatorWatch(CustomOpInliningMode):
    """A dispatch mode that records operators in the active Trace, poisons allocations and adds guard bands."""

    def __init__(self, poison: int | None = None, *, guard_bands: bool = False, in_torch: bool = False) -> None:
        super().__init__()
        self._in_torch = in_torch
        self._poison = poison
        self._guard_bands = guard_bands
        self._guarded: list[tuple[torch.Tensor, str]] = []

    def overruns(self) -> list[str]:
        """The allocations that something wrote past the end of."""
        with unwatched():
            return [name for band, name in self._guarded if not bool((band == self._poison).all())]

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorded = trace.active()
        if self._in_torch and recorded is not None and _rounds_floats(operator, args, kwargs):
            recorded.torch_rounds = True
            args = (_nudged(args[0], recorded.findings.nudge), *args[1:])
        result = _product(operator, args, kwargs) if operator in _PRODUCTS else operator(*args, **kwargs)
        with unwatched():
            if operator_name(operator) == "convolution" and args[0].numel() and not result.numel():
                raise RuntimeError("the convolution's window is larger than its input")  # as torch does, but for meta
            if self._poison is not None and operator_name(operator) in ALLOCATORS and not result.is_meta:
                self._fill_with_poison(result, guard=self._guard_bands and recorded is not None)
            if recorded is not None:
                _record(recorded, operator, args, kwargs, result)
        return result

    def _fill_with_poison(self, tensor: torch.Tensor, *, guard: bool) -> None:
        if guard:
            tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() + _GUARD_BYTES)
            name = f"a {dtype_name(tensor.dtype)} tensor of shape {list(tensor.shape)}"
            self._guarded.append((storage_bytes(tensor)[-_GUARD_BYTES:], name))
        storage_bytes(tensor).fill_(self._poison)


def _product(operator: Any, factors: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> Any:
    """Sums in float32 and rounds once, as tensor cores do. Many CPUs take 40 times as long with 16-bit floats."""
    with unwatched():
        dtype = factors[0].dtype
        if dtype in (torch.float16, torch.bfloat16) and all(each.is_cpu and each.dtype == dtype for each in factors):
            return operator(*(each.float() for each in factors), **kwargs).to(dtype)
    return operator(*factors, **kwargs)


def _rounds_floats(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """To integers. On the edge, another order of arithmetic rounds the other way."""
    name, dtype = operator_name(operator), kwargs.get("dtype")
    is_cast = (
        name == "_to_copy" and dtype not in (None, torch.bool) and not (dtype.is_floating_point or dtype.is_complex)
    )
    return (name in _ROUNDINGS or bool(is_cast)) and args[0].is_floating_point()


def _nudged(values: torch.Tensor, direction: int) -> torch.Tensor:
    """An integer has been rounded already, and stays."""
    if not direction:
        return values
    with unwatched():
        step = values.abs().clamp(min=1) * (direction * NUDGE_ULPS * torch.finfo(torch.float32).eps)
        if values.itemsize < 4:  # torch rounds each step to 16 bits, which a fused kernel need not
            step = values.abs() * (direction * torch.finfo(values.dtype).eps)
        return (
            values if bool((values == values.round()).all()) else torch.where(values.isfinite(), values + step, values)
        )


def _record(recorded: trace.Trace, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    name = operator_name(operator)
    if name in _SYNCS:
        recorded.syncs.append(f"aten.{name}")
    work = device_work(operator, args, kwargs, result)
    if work is None and name not in ALLOCATORS:
        return
    operands = read_operands(operator, args, kwargs)
    sources = {storage_key(tensor) for tensor in operands}
    if work is not None:
        callers = (
            line for frame, line in traceback.walk_stack(sys._getframe(1)) if is_user_file(frame.f_code.co_filename)
        )
        recorded.torch_ops.append(dataclasses.replace(work, line=next(callers, 0)))
        recorded.note_reads(sources)
        recorded.read_by_torch |= sources
    from_kernel = not sources.isdisjoint(recorded.from_kernels)
    for output in tensors_among(result):
        key = storage_key(output)
        if not operator._schema.is_mutable or distinct_bytes(output) == output.untyped_storage().nbytes():
            recorded.from_kernels.discard(key)
            recorded.rounded.pop(key, None)
        if from_kernel:
            recorded.from_kernels.add(key)
        if work is not None:
            recorded.written.add(key)
            recorded.written_by_torch.add(key)
        if any(source.is_floating_point() and source.itemsize > output.itemsize for source in operands):
            recorded.rounded[key] = dtype_name(output.dtype)
