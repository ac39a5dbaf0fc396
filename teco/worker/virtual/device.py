import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from torch.autograd.function import BackwardCFunction

from teco.hardware.cost import call_overhead_ms, estimate_launch, estimate_torch_op
from teco.hardware.gpus import find_gpu, installed_gpu
from teco.records.jobs.probe import MaskedFill
from teco.records.jobs.protocol import DeviceChoice
from teco.records.timing import Timing
from teco.worker import interpreter
from teco.worker.device import CaptureError
from teco.worker.shortcuts import take_shortcuts
from teco.worker.tracing import launches, trace
from teco.worker.tracing.buffers import LiveBuffers, ir_arguments
from teco.worker.tracing.launch_records import resources_of, work_of
from teco.worker.tracing.operators import OperatorWatch
from teco.worker.tracing.trace import LaunchEvent
from teco.worker.virtual.driver import VirtualDriver, stop_compiling_at_ttir
from teco.worker.virtual.generator import install_generator
from teco.worker.virtual.meta_tensors import MetaTensorMode
from teco.worker.virtual.streams import Streams
from teco.worker.virtual.torch_cuda import CudaFacade, install_cuda_module, install_default_device

# What the host spends on each, as measured on one Xeon. The launch has six arguments, and an allocation before it.
_LAUNCH_HOST_MS, _OPERATOR_HOST_MS, _REPLAY_HOST_MS = 0.020, 0.008, 0.003
_FAR_AHEAD_MS = 1000.0


class VirtualDevice:
    """The Device for a machine without the GPU. Its values come from the interpreter, and its times are estimates."""

    timing: Timing = "estimated"

    def __init__(self, choice: DeviceChoice, *, binaries: bool) -> None:
        self._gpu = installed_gpu(choice.properties) if choice.properties else find_gpu(choice.gpu)
        self._binaries = binaries
        self.streams = Streams(call_overhead_ms(self._gpu))
        self.facade = CudaFacade()
        self._handle: Callable[[LaunchEvent], None] = self._skip
        self._estimates: dict[tuple[Any, ...], float] = {}
        take_shortcuts()
        install_cuda_module(self._gpu, self.streams)
        install_generator()
        install_default_device(self.facade)
        triton.runtime.driver.set_active(VirtualDriver(self._gpu, self.streams, self._launch))
        launches.install_hooks()
        if not binaries:
            stop_compiling_at_ttir()

    @contextlib.contextmanager
    def running(
        self, *, contents: bool, masked_fill: MaskedFill = "zero", deadline: float | None = None
    ) -> Iterator[None]:
        idle_before = _idle_seconds()

        def execute(event: LaunchEvent) -> None:
            kernel, arguments = interpreter.load_kernel(event.compiled.asm["ttir"]), ir_arguments(event)
            recorded = trace.active()
            inspection = recorded.findings.new_inspection() if recorded else interpreter.LaunchInspection()
            hazards = interpreter.run_kernel(
                kernel,
                event.grid,
                arguments,
                masked_fill=masked_fill,
                find_buffer=LiveBuffers().find,
                deadline=deadline and deadline + _idle_seconds() - idle_before,
                inspection=inspection,
            )
            if recorded:
                recorded.hazards += hazards
                recorded.findings.add(kernel, event.compiled.src.fn.fn.__code__.co_filename, arguments, inspection)

        def in_backward(apply: Callable[..., Any], node: Any, *gradients: Any) -> Any:
            with self.facade.entered_once():  # torch leaves function modes behind when it enters autograd
                return apply(node, *gradients)

        self._estimates.clear()
        self._handle = execute if contents else self._estimate if self._binaries else self._check_addresses
        meta_tensors = MetaTensorMode(
            lambda op: self.streams.add_work(estimate_torch_op(self._gpu, op), _OPERATOR_HOST_MS)
        )
        with (
            self.facade,
            launches.patched(BackwardCFunction, "apply", in_backward),
            contextlib.nullcontext() if contents else meta_tensors,
        ):
            yield

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        with mock.patch.object(self.facade, "is_default_device", True):
            yield

    def values_unneeded(self) -> contextlib.AbstractContextManager[None]:
        return self.launching_with(self._skip)

    @contextlib.contextmanager
    def launching_with(self, handle: Callable[[LaunchEvent], None]) -> Iterator[None]:
        with mock.patch.object(self, "_handle", handle):
            yield

    def synchronize(self) -> None:
        pass

    def host_ms(self) -> float:
        return self.streams.host_ms

    def delay(self, ms: float) -> None:
        self.streams.add_work(ms)

    def captured(self, call: Callable[[], Any]) -> Callable[[], Any]:
        recorded, streams = trace.Trace(), self.streams
        with OperatorWatch(), trace.recording(recorded):
            is_unjoined = self.leaves_work_behind(call)
        if recorded.syncs or is_unjoined:
            why = f"the host waits for the GPU ({recorded.syncs[0]})" if recorded.syncs else "a stream is not joined"
            raise CaptureError(why)
        del recorded  # it holds the call's tensors, and with them its autograd graph
        streams.clock_ms = began = max(streams.clock_ms, streams.host_ms) + _FAR_AHEAD_MS
        call()
        return functools.partial(streams.add_work, streams.clock_ms - began, _REPLAY_HOST_MS)

    def leaves_work_behind(self, call: Callable[[], Any]) -> bool:
        self.streams.unjoined.clear()
        call()
        return bool(self.streams.unjoined)

    def _launch(self, event: LaunchEvent) -> None:
        for name, value in event.passed:
            if isinstance(value, torch.Tensor) and self.facade.is_on_host(value):
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        self.streams.add_work(0.0, _LAUNCH_HOST_MS)
        self._handle(event)

    def _skip(self, event: LaunchEvent) -> None:
        self.streams.add_work(1e-3)  # a benchmark in the user's test divides by its time

    def _estimate(self, event: LaunchEvent) -> None:
        scalars = tuple(value for _, value in event.passed if isinstance(value, int | float))
        key = (event.compiled.hash, event.grid, scalars)
        if key not in self._estimates:
            self._estimates[key] = estimate_launch(self._gpu, resources_of(event.compiled), work_of(event)).ms
        self.streams.add_work(self._estimates[key])

    def _check_addresses(self, event: LaunchEvent) -> None:
        if (recorded := trace.active()) is not None:
            kernel = interpreter.load_kernel(event.compiled.asm["ttir"])
            recorded.hazards += interpreter.check_addresses(
                kernel, event.grid, ir_arguments(event, recorded.from_kernels)
            )


def _idle_seconds() -> float:
    """Grows while this process waits, for a core or for the compiler. A kernel is not charged for that."""
    return time.monotonic() - time.process_time()


def warm_virtual_gpu() -> None:
    """Triggers the slow first uses: torch's meta operators, and the hash of Triton's installation."""
    from triton.backends.nvidia import compiler as nvidia
    from triton.compiler import code_generator, compiler  # noqa: F401

    with MetaTensorMode(lambda op: None):
        (torch.randn(2, 2) + 1).sum()
    for module in (triton.runtime.cache, compiler):
        if hasattr(module, "triton_key"):
            module.triton_key()
    nvidia.CUDABackend(triton.backends.compiler.GPUTarget("cuda", 80, 32)).hash()
