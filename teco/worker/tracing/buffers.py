"""Converts a launch's arguments to the Buffers and Pointers that the interpreter and the analysis take."""

import ctypes
import functools
import gc
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from teco.worker import interpreter
from teco.worker.inputs.arguments import storage_key
from teco.worker.tracing.launches import tensor_of
from teco.worker.tracing.operators import storage_bytes
from teco.worker.tracing.trace import LaunchEvent

_HOST = "cpu"
_MOST_INTEGERS = 2**20


def is_small_integers(tensor: torch.Tensor) -> bool:
    """Such as lengths and indices, whose values decide a kernel's work."""
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_INTEGERS


def ir_arguments(event: LaunchEvent, unknown: Container[int] = ()) -> list[Any]:
    """Tensors in host memory are shared, and a GPU's small integers copied. The rest and `unknown` have no contents."""
    buffers: dict[int, interpreter.Buffer] = {}
    arguments: list[Any] = []
    with torch._C.DisableTorchFunction():
        for name, value in event.passed:
            tensor = tensor_of(value)
            if tensor is None:
                arguments.append(value)
                continue
            key, storage = storage_key(tensor), tensor.untyped_storage()
            if key not in buffers and storage.device.type == _HOST and key not in unknown:
                buffers[key] = buffer_of(name, tensor)
            elif key not in buffers:
                is_small = is_small_integers(tensor) and storage.nbytes() <= 8 * _MOST_INTEGERS
                is_copied = is_small and storage.device.type != "meta" and key not in unknown
                contents = storage_bytes(tensor).cpu().numpy() if is_copied else None
                buffers[key] = interpreter.Buffer(name, (len(buffers) + 1) << 48, storage.nbytes(), contents)
            offset = value.data_ptr() - storage.data_ptr() if tensor.numel() else 0
            arguments.append(interpreter.Pointer(buffers[key], offset))
    return arguments


class LiveBuffers:
    """Finds the tensor behind a pointer loaded from memory. That is rare, so it searches all live tensors."""

    def find(self, address: int) -> interpreter.Buffer | None:
        buffers = (buffer for buffer in self._buffers if 0 <= address - buffer.address < buffer.nbytes)
        return next(buffers, None)

    @functools.cached_property
    def _buffers(self) -> list[interpreter.Buffer]:
        with torch._C.DisableTorchFunction():
            live = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
            # Held, since a collection during the launch would free memory that a buffer still covers.
            self._held = {storage_key(t): t for t in live if t.device.type == "cpu" and t.layout == torch.strided}
            return [buffer_of("a tensor reached through a loaded pointer", t) for t in self._held.values()]


def buffer_of(name: str, tensor: torch.Tensor) -> interpreter.Buffer:
    storage = tensor.untyped_storage()
    size, address = storage.nbytes(), storage.data_ptr()
    memory = (ctypes.c_uint8 * size).from_address(address) if size else bytearray()
    return interpreter.Buffer(name, address, size, np.frombuffer(memory, dtype=np.uint8))
