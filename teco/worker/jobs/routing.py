"""Sends each job to the code that does it."""

import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from teco.records.jobs import protocol
from teco.worker.confinement.linux import shortfall
from teco.worker.device import CudaDevice, Device, installed_properties
from teco.worker.faults import fault_from
from teco.worker.jobs import capture, compare, lookups, observe, spec, timing, triton_api
from teco.worker.jobs.reuse import ReuseCheck
from teco.worker.json_files import watch_json_files
from teco.worker.virtual.device import VirtualDevice, warm_virtual_gpu


def warm_up() -> None:
    """Does the slow start-up work once, before any fork. Nothing here may touch CUDA or start a thread."""
    torch.set_num_threads(1)
    warm_virtual_gpu()


def run_job(job: protocol.Job, directory: Path) -> Iterator[protocol.Reply]:
    try:
        if isinstance(job, protocol.ObserveJob | protocol.ProfileJob) and job.subject.laid:
            watch_json_files(job.subject.laid)
        match job:
            case protocol.EnvironmentJob():
                yield _environment()
            case protocol.ApiJob():
                yield triton_api.read_api()
            case protocol.SpecJob():
                yield spec.discover(job, _open(job.device, binaries=False))
            case protocol.CaptureJob():
                capture.record_calls(job, _open(job.device, binaries=False))
            case protocol.ObserveJob():
                device = _open(job.subject.device, binaries=job.only_compiles or job.subject.device.reuses_process)
                yield from observe.observe(job, device, directory)
            case protocol.CompareJob():
                yield from compare.compare(job)
            case protocol.ProfileJob():
                yield from timing.profile(job, _open(job.subject.device, binaries=True))
            case protocol.LookupJob():
                device = _open(job.subject.device, binaries=False)
                yield from lookups.look_up(job, device, watch_json_files(job.subject.laid))
            case protocol.LoweringJob():
                from teco.worker.lowering.job import lower  # Inductor takes seconds to import

                yield lower(job, _open(job.subject.device, binaries=False))
            case protocol.PairedTimingJob():
                yield from timing.time_paired(job, _open(job.original.device, binaries=True))
            case protocol.SingleCallJob():
                yield timing.single_call(job, _open(job.subject.device, binaries=True))
    except (Exception, SystemExit) as error:
        yield fault_from(error)


def reuse_check(job: protocol.Job) -> ReuseCheck:
    assert isinstance(job, protocol.ObserveJob | protocol.ProfileJob)
    _open(job.subject.device, binaries=True)  # first, as it changes what the check watches
    return ReuseCheck(real=job.subject.device.real)


@functools.cache
def _open(choice: protocol.DeviceChoice, *, binaries: bool) -> Device:
    """Without `binaries`, the virtual GPU stops compiling at the IR that it executes."""
    if choice.with_allocator and hasattr(triton, "set_allocator"):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    return CudaDevice() if choice.real else VirtualDevice(choice, binaries=binaries)


def _environment() -> protocol.Environment:
    versions = platform.python_version(), str(torch.__version__), str(triton.__version__)
    if not torch.cuda.is_available():
        return protocol.Environment(*versions, unconfined=shortfall())
    if torch.version.hip:
        return protocol.Environment(*versions, unconfined=shortfall(), rocm=str(torch.version.hip))
    try:
        torch.cuda.init()  # `is_available` asked only NVML, which also answers for a driver that is too old
    except RuntimeError as error:
        return protocol.Environment(*versions, unconfined=shortfall(), driver_error=str(error))
    # CUDA's own count: NVML's may be higher, as with MIG.
    count, named = torch._C._cuda_getDeviceCount(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in named.split(",")] if named else [str(index) for index in range(count)]
    gpus = tuple(
        protocol.InstalledGpu(
            str(getattr(torch.cuda.get_device_properties(index), "uuid", names[index])),
            installed_properties(index),
            names[index] if count > 1 else "",
        )
        for index in range(count)
    )
    return protocol.Environment(*versions, gpus[0].properties, gpus[0].id, gpus, shortfall())
