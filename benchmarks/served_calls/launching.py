"""Makes a drawn call on the virtual GPU, on tensors without contents, and tells what it launched."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner

from benchmarks.served_calls.fallbacks import Fallbacks, watching_fallbacks
from benchmarks.served_calls.records import Draw, Request
from teco.hardware.gpus import find_gpu
from teco.records.jobs.probe import Inputs
from teco.records.jobs.protocol import Code, DeviceChoice, InputSource, SpecJob
from teco.records.work import TorchOp
from teco.worker.inputs.arguments import Arguments, storage_key
from teco.worker.inputs.builder import InputBuilder, float_tensors
from teco.worker.inputs.targets import LoadedTarget, load_target
from teco.worker.jobs.spec import discover
from teco.worker.tracing import launches, trace
from teco.worker.tracing.effects import differentiable
from teco.worker.tracing.operator_costs import tensors_among
from teco.worker.tracing.operators import OperatorWatch
from teco.worker.virtual.device import VirtualDevice

_LOCATIONS = re.compile(r"^#loc.*\n| loc\(.*?\)(?=,|\)|$)", re.MULTILINE)
_NAME = re.compile(r"[%@][\w$.]+")


@dataclass(frozen=True)
class KernelLaunch:
    code: str  # the IR, which has the constants folded in
    grid: tuple[int, int, int]
    scalars: tuple[int | float, ...]
    num_warps: int
    num_stages: int
    constants: str = field(compare=False)  # one that the code does not use changes nothing


@dataclass(frozen=True)
class Work:
    """What a call put on the GPU. Two are equal if the same code ran in the same way."""

    launches: tuple[KernelLaunch, ...]
    torch_ops: tuple[TorchOp, ...]  # a rewrite may do no more than drop a zero-fill
    autotune_configs: tuple[str, ...]  # another list is new code, whichever config wins
    hazard: str = field(compare=False)
    fallbacks: Fallbacks = field(compare=False)


class Caller:
    """Calls either version of one kernel. A process has one, since it replaces Triton's driver."""

    def __init__(self, request: Request, *, whole_compiles: bool) -> None:
        choice = DeviceChoice(request.gpu)
        self._memory_bytes = find_gpu(request.gpu).memory_bytes
        self._device = VirtualDevice(choice, binaries=whole_compiles)
        found = discover(SpecJob(request.original, request.spec, choice), self._device)
        self.cases, self._target = found.cases, found.target
        self._builder = InputBuilder(InputSource(request.original, request.spec), self._device)

    def work_of(self, code: Code, draw: Draw) -> Work:
        """Raises what the call raises, and MemoryError if its tensors would not fit."""
        recorded, configs = trace.Trace(), []

        def note_configs(prune: Callable[..., Any], tuner: Autotuner, kwargs: dict[str, Any]) -> Any:
            left = prune(tuner, kwargs)
            configs.extend(map(str, left[1:]))  # the first is forced, so the launch shows it
            return left

        with (
            self._prepared(code, draw) as (loaded, arguments),
            watching_fallbacks(loaded.module) as fallbacks,
            launches.forced_autotuning(0, trial_runs=False),
            launches.patched(Autotuner, "prune_configs", note_configs),
            OperatorWatch(),
            trace.recording(recorded),
        ):
            results = _call(loaded, arguments)
        tensors = tensors_among(arguments, results, [event.passed for event in recorded.launches])
        if sum({storage_key(t): t.untyped_storage().nbytes() for t in tensors}.values()) > self._memory_bytes:
            raise MemoryError("the call's tensors do not fit in the GPU's memory")
        hazard = next((hazard.kind for hazard in recorded.hazards), "")
        kernels = tuple(map(_described, recorded.launches))
        return Work(kernels, tuple(recorded.torch_ops), tuple(configs), hazard, fallbacks)

    def estimated_ms(self, code: Code, draw: Draw) -> float:
        with self._prepared(code, draw) as (loaded, arguments):
            _call(loaded, arguments)  # autotunes
            return float(triton.testing.do_bench(lambda: _call(loaded, arguments), return_mode="median"))

    @contextlib.contextmanager
    def _prepared(self, code: Code, draw: Draw) -> Iterator[tuple[LoadedTarget, Arguments]]:
        # Loaded afresh, since a module may log each reason only once, and an autotuner remembers its choice.
        with self._device.running(contents=True):
            loaded = load_target(code, self._target)
        with self._device.running(contents=False):
            case = dataclasses.replace(self.cases[draw.case], sizes=draw.sizes)
            arguments = self._builder.build(Inputs(case), loaded)
            floats = [*float_tensors(loaded.function, arguments).values()]
            # A tensor whose dtype is not the first one's, such as a float32 table, has it on purpose.
            changed = {id(t): _in_dtype(t, draw.dtype) for t in floats if t.dtype == floats[0].dtype}
            yield loaded, arguments.replace(changed)


def _in_dtype(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return tensor.detach().to(getattr(torch, dtype)).requires_grad_(tensor.requires_grad)


def _call(loaded: LoadedTarget, arguments: Arguments) -> Any:
    """With the backward pass, if an input asks for a gradient."""
    result = arguments.call(loaded.function)
    outputs = [tensor for _, tensor in differentiable(result)]
    leaves = [tensor for tensor in tensors_among(arguments) if tensor.requires_grad]
    if not (outputs and leaves):
        return result
    return result, torch.autograd.grad(outputs, leaves, [torch.empty_like(out) for out in outputs], allow_unused=True)


def _described(event: trace.LaunchEvent) -> KernelLaunch:
    # Names become numbers, so that a kernel that was only moved or renamed is the same kernel.
    numbers: dict[str, int] = {}
    code = _LOCATIONS.sub("", event.compiled.asm["ttir"])
    code = _NAME.sub(lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", code)
    scalars = tuple(value for _, value in event.passed if isinstance(value, int | float))
    parameters, options = event.compiled.src.fn.params, event.compiled.metadata
    constants = ", ".join(f"{each.name}={event.values[each.name]}" for each in parameters if each.is_constexpr)
    return KernelLaunch(code, event.grid, scalars, options.num_warps, options.num_stages, constants)
