"""The virtual GPU under a program whose calls are being recorded. It computes only what is cheap, and times nothing."""

import atexit
import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from teco.records.jobs.protocol import DeviceChoice
from teco.worker import interpreter
from teco.worker.faults import fault_from
from teco.worker.recorder.call_log import CallLog
from teco.worker.tracing import launches
from teco.worker.tracing.buffers import LiveBuffers, ir_arguments
from teco.worker.tracing.operators import unwatched
from teco.worker.tracing.trace import LaunchEvent
from teco.worker.virtual.device import VirtualDevice
from teco.worker.virtual.placeholders import Placeholders, ScalarShortcut
from teco.worker.virtual.torch_cuda import CudaFacade, stand_in_class

_LAUNCH_SECONDS = 4.0
# Of all launches together. Integers may be the indices of a later call, while floats only feed a test's assertions.
_SECONDS_FOR_FLOATS, _SECONDS_FOR_INTEGERS = 8.0, 40.0


class _RecordingGpu:
    """Runs a launch if its inputs are known and the time budget allows, and else marks its outputs as unknown."""

    def __init__(self, device: VirtualDevice, log: CallLog) -> None:
        self.placeholders = Placeholders()
        self.is_on_host = device.facade.is_on_host
        self.sample_of = self.placeholders.sample_of
        self._log = log
        self._seconds = 0.0

    def launch(self, event: LaunchEvent) -> None:
        with unwatched():
            values = [launches.tensor_of(value) for _, value in event.passed]
            written = tensors = [tensor for tensor in values if tensor is not None]
            began = time.monotonic()
            try:
                kernel = interpreter.load_kernel(event.compiled.asm["ttir"])
                written = [t for index in kernel.written_arguments if (t := values[index]) is not None]
                if self._is_worth_running(tensors, written):
                    deadline, find = began + _LAUNCH_SECONDS, LiveBuffers().find
                    interpreter.run_kernel(kernel, event.grid, ir_arguments(event), find_buffer=find, deadline=deadline)
                    return
            except (interpreter.TooSlow, interpreter.UnsupportedKernel):
                pass
            finally:
                self._seconds += time.monotonic() - began
            for tensor in written:
                self.placeholders.mark_unknown(tensor)

    def _is_worth_running(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        if any(self.sample_of(tensor) is not None for tensor in tensors):
            return False
        if any(tensor.dtype in (torch.int32, torch.int64) for tensor in written):
            return self._seconds < _SECONDS_FOR_INTEGERS
        return self._seconds < _SECONDS_FOR_FLOATS and not self._log.in_benchmark


@contextlib.contextmanager
def recording_on(device: VirtualDevice, log: CallLog) -> Iterator[None]:
    log.virtual_gpu = gpu = _RecordingGpu(device, log)
    device.facade.separates_host = True
    device.streams.event_overhead_ms = log.dummy_ms
    _install_stand_ins(device.facade)
    with (
        device.running(contents=True),
        device.launching_with(gpu.launch),
        launches.forced_autotuning(0, trial_runs=False),
        gpu.placeholders,
        ScalarShortcut(gpu.placeholders),
    ):
        yield


def record_until_exit(gpu_name: str, log: CallLog) -> None:
    """Starts the virtual GPU in a process of the user's command, for as long as that runs."""
    log.explain = lambda error: fault_from(error).of_original
    stack = contextlib.ExitStack()
    stack.enter_context(recording_on(VirtualDevice(DeviceChoice(gpu_name), binaries=False), log))
    atexit.register(stack.close)
    gc.freeze()  # a search for the tensor at an address would otherwise go through all of torch's own objects


def _install_stand_ins(facade: CudaFacade) -> None:
    """Stubs the CUDA features that tests and benchmarks use, but a kernel's launcher must not."""
    construct = torch.autocast.__init__

    def autocast_on_the_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        construct(context, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    torch.autocast.__init__ = autocast_on_the_cpu
    torch.Generator = stand_in_class(torch.Generator)  # on the CPU, whichever device is named
    torch.Generator.__module__ = "torch"
    run_backward = torch.autograd._engine_run_backward

    def backward_on_the_gpu(*args: Any, **kwargs: Any) -> Any:
        with facade.entered_once():  # checkpointing runs the forward pass again in there
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = backward_on_the_gpu
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    if hasattr(torch, "accelerator"):  # from torch 2.6
        torch.accelerator.synchronize = torch.cuda.synchronize
    torch.cuda.graph = lambda *_, **__: contextlib.nullcontext()
    torch.cuda.CUDAGraph = _Graph


class _Graph:
    """A stub for CUDAGraph. Capturing has already made the calls, so a replay does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None
