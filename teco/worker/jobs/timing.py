"""Times calls. On the virtual GPU the same code reads a clock that the cost model advances."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton

from teco.records.calls import Call
from teco.records.jobs.probe import Inputs
from teco.records.jobs.protocol import DeviceChoice, PairedTimes, PairedTimingJob, ProfileJob, SingleCallJob, Subject
from teco.records.profile import CaseProfile
from teco.records.text import one_line
from teco.records.timing import Duration
from teco.records.verdict import Fault
from teco.records.workload import Case, Mode
from teco.worker.device import CaptureError, Device
from teco.worker.faults import fault_from, is_sticky
from teco.worker.inputs.arguments import Arguments, describe_call, named_values, storage_key, tensors_in
from teco.worker.inputs.builder import InputBuilder, cotangents_for
from teco.worker.inputs.targets import LoadedTarget, load_target
from teco.worker.tracing import trace
from teco.worker.tracing.effects import Snapshot, differentiable
from teco.worker.tracing.launch_records import describe_launch, stored_shares
from teco.worker.tracing.launches import share_of_configs
from teco.worker.tracing.operator_costs import distinct_bytes, tensors_among
from teco.worker.tracing.operators import OperatorWatch, unwatched
from teco.worker.triton_versions import benchmark_cache

_BLOCK_MS = 10.0
_BLOCK_CALLS = (3, 50)
_HOST_CALLS, _SCREENING_HOST_CALLS = 100, 3
_HIDDEN_HOST_MS = 0.03  # the fastest GPUs flush their L2 in about this long

_Runnable = Callable[[], Any]


@dataclass(eq=False)
class _TimedCall:
    """One call as it is timed: the forward pass, and the backward pass where the workload has one."""

    loaded: LoadedTarget
    function: Any
    arguments: Arguments
    tensors: dict[str, torch.Tensor]
    inputs: Inputs
    mode: Mode
    cotangents: list[torch.Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._leaves = [t for t in self.tensors.values() if t.requires_grad] if self.mode == "forward_backward" else []

    def __call__(self) -> Any:
        self.loaded.activate()
        result = self.arguments.call(self.function)
        if not self._leaves or not (outputs := [tensor for _, tensor in differentiable(result)]):
            return result
        if not self.cotangents:
            self.cotangents += cotangents_for(outputs, self.inputs)  # in place, since calls may share the list
        return result, torch.autograd.grad(outputs, self._leaves, self.cotangents, allow_unused=True)


def profile(job: ProfileJob, device: Device) -> Iterator[CaseProfile]:
    builder, loaded = InputBuilder(job.subject.inputs, device), _load(job.subject, device)
    timed = builder.spec["reference"] if job.reference else loaded.function
    for case in job.cases:
        try:
            with device.running(contents=job.subject.device.real), share_of_configs(*job.share):
                call = _prepare(builder, loaded, timed, Inputs(case), job.mode)
                found = (_profile_compiled if job.compiled else _profile)(call, case, device, job.subject.device)
                del call  # it holds GPU memory
        except (Exception, SystemExit) as error:
            yield CaseProfile(case.label, fault=fault_from(error))
            if is_sticky(error):
                return
        else:
            yield found
            if job.subject.device.real and found.fault and found.fault.kind == "host_sync":
                return  # a failed capture may spoil the process


def single_call(job: SingleCallJob, device: Device) -> CaseProfile:
    builder, loaded = InputBuilder(job.subject.inputs, device), _load(job.subject, device)
    with device.running(contents=job.subject.device.real):
        call = _prepare(builder, loaded, loaded.function, Inputs(job.case), job.mode)
        call()
        device.synchronize()
        torch.cuda.cudart().cudaProfilerStart()
        call()
        device.synchronize()
        torch.cuda.cudart().cudaProfilerStop()
    return CaseProfile(job.case.label)


def time_paired(job: PairedTimingJob, device: Device) -> Iterator[PairedTimes]:
    builder = InputBuilder(job.original.inputs, device)
    with device.running(contents=True):
        codes = (job.original.code, job.candidate, job.original.code)
        versions = [load_target(code, job.original.target) for code in codes]
    shuffler = random.Random(job.seed)
    for case in job.cases:
        with device.running(contents=job.original.device.real):
            times = _time_blocks(
                _calls_sharing_inputs(builder, versions, Inputs(case, job.seed), job.mode), job, shuffler, device
            )
        yield times


def trace_once(builder: InputBuilder, loaded: LoadedTarget, case: Case, mode: Mode) -> tuple[Call, trace.Trace]:
    call = _prepare(builder, loaded, loaded.function, Inputs(case), mode)
    return describe_call(named_values(loaded.function, call.arguments)), _traced(call)[0]


def _load(subject: Subject, device: Device) -> LoadedTarget:
    with device.running(contents=True):
        return load_target(subject.code, subject.target)


def _prepare(builder: InputBuilder, loaded: LoadedTarget, timed: Any, inputs: Inputs, mode: Mode) -> _TimedCall:
    arguments = builder.build(inputs, loaded)
    return _TimedCall(loaded, timed, arguments, tensors_in(named_values(loaded.function, arguments)), inputs, mode)


def _calls_sharing_inputs(
    builder: InputBuilder, versions: list[LoadedTarget], inputs: Inputs, mode: Mode
) -> list[_TimedCall]:
    """Calls on one set of arguments and cotangents, as the GPU may have no room for more."""
    original = versions[0]
    original.activate()
    call = _prepare(builder, original, original.function, inputs, mode)
    return [replace(call, loaded=one, function=one.function, arguments=one.adopt(call.arguments)) for one in versions]


def _profile(call: _TimedCall, case: Case, device: Device, choice: DeviceChoice) -> CaseProfile:
    call()  # compiles and autotunes
    recorded, outputs = _traced(call)
    with unwatched():
        launches = tuple(map(describe_launch, recorded.launches))
        io_bytes = _io_bytes(recorded, [*call.tensors.values(), *call.cotangents], tensors_among(outputs))
        saved_bytes = _bytes_among(list(call.tensors.values()), recorded.read) if call.cotangents else 0
        shares = stored_shares(recorded, launches, call.tensors, outputs)
    torch_ops = tuple(recorded.torch_ops)
    del recorded, outputs  # they hold GPU memory
    try:
        ms = _device_ms(device.captured(call) if choice.cuda_graph else call, device, real=choice.real)
    except CaptureError as error:
        return CaseProfile(case.label, fault=Fault("host_sync", _not_capturable(error), case.label))
    if len(_traced(call)[0].launches) < len(launches):
        fault = Fault("wrong_after_warmup", "later calls launch fewer kernels than the second did", case.label)
        return CaseProfile(case.label, fault=fault)
    if not launches and not torch_ops:
        return CaseProfile(case.label, fault=Fault("stale_result", "a repeated call does no work at all", case.label))
    return CaseProfile(
        case.label, Duration(ms, device.timing), None, launches, torch_ops, io_bytes, shares, saved_bytes
    )


def _profile_compiled(call: _TimedCall, case: Case, device: Device, choice: DeviceChoice) -> CaseProfile:
    """For this case's shapes alone, which is torch.compile at its best. It is not traced: a mode would turn it off."""
    from torch._inductor import config

    torch.compiler.reset()
    compiled = replace(call, function=torch.compile(call.function, dynamic=False))
    with config.patch(compile_threads=1):
        compiled()
    ms = _device_ms(device.captured(compiled) if choice.cuda_graph else compiled, device, real=choice.real)
    return CaseProfile(case.label, Duration(ms, device.timing))


def _traced(call: _TimedCall) -> tuple[trace.Trace, Any]:
    recorded = trace.Trace()
    with OperatorWatch(), trace.recording(recorded):
        return recorded, call()


def _io_bytes(recorded: trace.Trace, arguments: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    return _bytes_among(arguments, recorded.read) + _bytes_among(arguments + outputs, recorded.written)


def _bytes_among(tensors: list[torch.Tensor], touched: set[int]) -> int:
    views = {(storage_key(t), t.storage_offset()): t for t in tensors if storage_key(t) in touched}
    return sum(map(distinct_bytes, views.values()))


def _device_ms(call: _Runnable, device: Device, *, real: bool) -> float:
    """do_bench times the host once that takes longer than the flush, so such a call is timed behind a delay."""
    ms = float(triton.testing.do_bench(call, return_mode="median"))
    [host] = _host_ms([call], device, _SCREENING_HOST_CALLS if real else 1)
    if delay := _delay_for(host, ms):
        return _block_ms(call, _repeats(ms + delay) if real else 1, delay, device, benchmark_cache().zero_)
    return ms


def _time_blocks(calls: list[_TimedCall], job: PairedTimingJob, shuffler: random.Random, device: Device) -> PairedTimes:
    cache, snapshot, choice = benchmark_cache(), Snapshot(calls[0].tensors), job.original.device
    for call in calls:
        call()
    mutated = snapshot.changed()

    def reset() -> None:
        snapshot.restore(mutated)
        cache.zero_()

    timed = [device.captured(call) if choice.cuda_graph else call for call in calls]
    old_host, new_host = _host_ms(timed[:2], device, _HOST_CALLS if choice.real else 1)
    first = _block_ms(timed[0], _BLOCK_CALLS[0] if choice.real else 1, 0.0, device, reset)
    delay = _delay_for(max(old_host, new_host), 0.0)  # the candidate may be far faster than the original
    medians: list[list[float]] = [[] for _ in calls]
    for _ in range(job.blocks):
        for index in shuffler.sample(range(len(calls)), len(calls)):
            medians[index].append(_block_ms(timed[index], _repeats(first) if choice.real else 1, delay, device, reset))
    original, candidate, control = map(tuple, medians)
    # Last, since a failed capture may spoil the process.
    is_capturable = choice.cuda_graph or not _why_not_captured(calls[0], device)
    breaks = _why_not_captured(calls[1], device) if is_capturable and not choice.cuda_graph else ""
    host_us = old_host * 1e3, new_host * 1e3
    return PairedTimes(device.timing, original, candidate, control, host_us, breaks, is_capturable)


def _block_ms(call: _Runnable, repeats: int, delay: float, device: Device, reset: _Runnable) -> float:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        reset()
        if delay:
            device.delay(delay)
        start.record()
        call()
        end.record()
    device.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def _repeats(ms: float) -> int:
    fewest, most = _BLOCK_CALLS
    return min(most, max(fewest, int(_BLOCK_MS / ms)))


def _delay_for(host_ms: float, device_ms: float) -> float:
    """Long enough for the host to issue the whole call first. 0 where its time is hidden or hardly counts."""
    return 2 * host_ms if host_ms > max(_HIDDEN_HOST_MS, device_ms / 100) else 0.0


def _host_ms(calls: Sequence[_Runnable], device: Device, rounds: int) -> list[float]:
    """What the CPU spends on each call. They take turns, so that its drift cancels."""
    spans: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, spans, strict=True):
            device.synchronize()
            began = device.host_ms()
            call()
            own.append(device.host_ms() - began)
    return list(map(statistics.median, spans))


def _why_not_captured(call: _Runnable, device: Device) -> str:
    try:
        device.captured(call)
    except CaptureError as error:
        return _not_capturable(error)
    return ""


def _not_capturable(error: CaptureError) -> str:
    return f"it cannot be captured in a CUDA graph: {one_line(str(error), 300)}"
