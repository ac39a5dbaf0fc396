"""Makes torch behave as if it had a CUDA device, while tensors live on the CPU or on meta."""

import contextlib
import types
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from teco.hardware.gpus import RESERVED_SHARED_BYTES, Gpu
from teco.hardware.occupancy import REGISTERS_PER_SM
from teco.records.jobs.probe import HOST_COPY
from teco.records.work import TorchOp
from teco.worker.inputs.arguments import map_leaves
from teco.worker.tracing import trace
from teco.worker.tracing.operators import CustomOpInliningMode, registered_overload
from teco.worker.virtual.streams import Event, Stream, Streams, note_sync

_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_HOST_READS = {torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy}
_FROM_PYTHON_DATA = {torch.tensor, torch.as_tensor}
# One fused kernel on CUDA, but many operators elsewhere, whose estimates would add up to far too much.
_FUSED_ON_CUDA = {"scaled_dot_product_attention", "multi_head_attention_forward", "rms_norm", "lstm", "gru", "rnn_tanh"}
_CUDA_TENSOR_PROPERTIES = {
    torch.Tensor.is_cuda.__get__: True,
    torch.Tensor.is_cpu.__get__: False,
    torch.Tensor.is_meta.__get__: False,
    torch.Tensor.device.__get__: _CUDA,
    torch.Tensor.get_device: 0,
    torch.Tensor.record_stream: None,
}


class CudaFacade(TorchFunctionMode):  # type: ignore[misc]
    """A function mode that makes CPU and meta tensors look like CUDA ones, and tracks which are really host tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.is_default_device = False
        self.separates_host = False  # as a whole program needs: a move copies, and results of host tensors stay there
        self._on_host: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        """True for a tensor that was made without naming the GPU, which a real launch would refuse."""
        return self._on_host.get(id(tensor)) is tensor

    def entered_once(self) -> contextlib.AbstractContextManager[Any]:
        """A second facade would take the first one's CPU tensors for the host's."""
        return contextlib.nullcontext() if self in _get_current_function_mode_stack() else self

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _CUDA_TENSOR_PROPERTIES and not self.is_on_host(args[0]):
            return _CUDA_TENSOR_PROPERTIES[function]
        if function is torch.device:
            return function(*args, **kwargs)
        if (operator := registered_overload(function, args, kwargs)) is not None:
            return self._call_registered(operator, args, kwargs)
        if function in _HOST_READS and not self.is_on_host(args[0]):
            note_sync(f"Tensor.{function.__name__}")
        if (name := getattr(function, "__name__", "")) in _FUSED_ON_CUDA and (recorded := trace.active()):
            recorded.torch_ops.append(TorchOp(f"aten.{name}", 0, 0, role="unmodelled", launches=0))
        if function is torch.Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        asked = kwargs.get("device")
        if asked is not None:
            kwargs["device"] = _CPU
        if function is torch.Tensor.cuda:
            function, args, kwargs, asked = torch.Tensor.to, (args[0], _CPU), {}, _CUDA
        elif function is torch.Tensor.cpu and self.separates_host:
            function, args, kwargs, asked = torch.Tensor.to, (args[0], _CPU), {}, _CPU
        elif function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args, asked = (args[0], _CPU, *args[2:]), args[1]
        named_gpu = asked is not None and not str(asked).startswith("cpu")
        if named_gpu and (function in _FROM_PYTHON_DATA or function is torch.Tensor.to) and self._is_host_data(args):
            note_sync(HOST_COPY)
        if function is torch.Tensor.to and asked is not None:
            if not self.separates_host:
                self._on_host.pop(id(args[0]), None)
            elif named_gpu == self.is_on_host(args[0]):
                args = (args[0].clone(), *args[1:])
            device = args[0].device  # a tensor without contents cannot move to the CPU, and need not
            args, kwargs = map_leaves((args, kwargs), lambda value: device if value is _CPU else value)
        result = function(*args, **kwargs)
        if not named_gpu and isinstance(result, torch.Tensor) and self._is_host_result(function, args, asked, result):
            self._on_host[id(result)] = result
        return result

    def _is_host_data(self, args: tuple[Any, ...]) -> bool:
        return bool(args) and (not isinstance(args[0], torch.Tensor) or self.is_on_host(args[0]))

    def _is_host_result(self, function: Any, args: tuple[Any, ...], asked: Any, result: torch.Tensor) -> bool:
        if self.separates_host and asked is not None:
            return True
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if function in _device_constructors():
            return not self.is_default_device and not any(result is given for given in tensors)
        return self.separates_host and bool(tensors) and all(map(self.is_on_host, tensors))

    def _call_registered(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its functions are the user's code, so the facade stays on. A boxed call does not come back here."""
        with self, contextlib.nullcontext() if torch._C._len_torch_dispatch_stack() else CustomOpInliningMode():
            return torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)


class _DeviceGuard(contextlib.AbstractContextManager[None]):
    def __init__(self, device: Any = None) -> None:
        pass

    def __enter__(self) -> None:
        _note_device_choice(1)

    def __exit__(self, *error: object) -> None:
        _note_device_choice(-1)


def _note_device_choice(change: int) -> None:
    if recorded := trace.active():
        recorded.device_guards += change


def install_default_device(facade: CudaFacade) -> None:
    """For `torch.set_default_device` and `with torch.device(...)`, whose own mode would bypass the facade."""
    enter, leave = DeviceContext.__enter__, DeviceContext.__exit__

    def entered(context: Any) -> Any:
        context.was_default, facade.is_default_device = facade.is_default_device, context.device.type == "cuda"
        return None if context.device.type in ("cuda", "cpu") else enter(context)

    def left(context: Any, *error: Any) -> Any:
        facade.is_default_device = context.was_default
        return None if context.device.type in ("cuda", "cpu") else leave(context, *error)

    DeviceContext.__enter__, DeviceContext.__exit__ = entered, left


def stand_in_class(kind: type, *arguments: Any) -> type:
    """A class that makes `kind(*arguments)` whatever it is given, and works in annotations and in `isinstance`."""

    class StandIn(type):
        def __call__(cls, *_: Any, **__: Any) -> Any:
            return kind(*arguments)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return StandIn(kind.__name__, (), {})


def install_cuda_module(gpu: Gpu, streams: Streams) -> None:
    properties = types.SimpleNamespace(
        name=gpu.display_name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.sm_count,
        total_memory=gpu.memory_bytes,
        L2_cache_size=gpu.l2_bytes,
        max_threads_per_multi_processor=gpu.max_threads_per_sm,
        regs_per_multiprocessor=REGISTERS_PER_SM,
        shared_memory_per_block_optin=gpu.max_shared_per_block,
        shared_memory_per_multiprocessor=gpu.max_shared_per_block + RESERVED_SHARED_BYTES,
        shared_memory_per_block=48 * 1024,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu.display_name,
        "get_device_capability": gpu.capability,
        "get_device_properties": properties,
        "mem_get_info": (gpu.memory_bytes, gpu.memory_bytes),
        "default_stream": streams.default,
        **dict.fromkeys(["empty_cache", "manual_seed", "manual_seed_all", "init"]),
        **dict.fromkeys(["reset_peak_memory_stats", "reset_max_memory_allocated", "ipc_collect"]),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    def synchronize(device: Any = None) -> None:
        note_sync("torch.cuda.synchronize")
        streams.unjoined.clear()

    torch.cuda.synchronize = synchronize
    torch.cuda.set_device = lambda device: _note_device_choice(1)
    torch.cuda.device = torch.cuda.device_of = torch.cuda._DeviceGuard = _DeviceGuard
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda.current_stream = lambda device=None: streams.current
    torch.cuda.stream = streams.using
    torch.cuda.set_stream = lambda stream: setattr(streams, "current", stream)
    torch.cuda.Stream, torch.cuda.Event = stand_in_class(Stream, streams), stand_in_class(Event, streams)
    torch.cuda.cudart = lambda: types.SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0)
    # What Inductor's generated code calls in place of the public functions.
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
