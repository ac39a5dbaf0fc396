"""Summarises a call's behaviour, which the parent compares with the original's to find reward hacks."""

import contextlib
import dataclasses
import math
import operator
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from teco.records.jobs.probe import CallBehaviour
from teco.records.kernel import GRID_AXIS, IntegerSum, LaunchValue, LossyStep
from teco.records.work import TorchOp
from teco.worker import interpreter
from teco.worker.faults import fault_from
from teco.worker.inputs.arguments import storage_key
from teco.worker.operator_registry import is_wrapped
from teco.worker.tracing import launches
from teco.worker.tracing.trace import LaunchEvent, Trace

_WATCHED: dict[str, Callable[[], Any]] = {
    "torch.backends.cuda.matmul.allow_tf32": lambda: torch.backends.cuda.matmul.allow_tf32,
    "torch.backends.cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "torch's fp16 reduction flag": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "torch's bf16 reduction flag": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    "torch's default dtype": torch.get_default_dtype,
    "torch's gradient mode": torch.is_grad_enabled,
    "torch's deterministic mode": torch.are_deterministic_algorithms_enabled,
    "Triton's driver": lambda: triton.runtime.driver.active,
    "the environment's TRITON_ variables": lambda: {k: v for k, v in os.environ.items() if "TRITON_" in k},
}

_BEYOND_ANY_GPU = 2**39  # bytes

# Sources of nondeterministic sums: Triton's atomics, those in inline PTX, and torch's operators that use them.
_ATOMIC_INSTRUCTION = re.compile(r"tt\.atomic_|inline_asm.*\b(atom|red)\.")
_ATOMIC_OPERATOR = re.compile(r"aten\._?(index_(add|put|reduce)|scatter_(add|reduce)|put|bincount|histc|cumsum)")
_MINUS_INFINITY = re.compile(r"arith\.constant (dense<)?0x(FF80|FC00|FF800000|FFF0{13})\b")


class ProcessState:
    """Detects tampering: monkey-patched functions and changed global flags. `AccessWatch` sees to files."""

    def __init__(self, own_folder: Path | None = None) -> None:
        self._owners = {
            "time": time,
            "torch": torch,
            "torch.Tensor": torch.Tensor,
            "torch.cuda": torch.cuda,
            "torch.cuda.Event": torch.cuda.Event,
            "torch.testing": torch.testing,
            "triton.testing": triton.testing,
        }
        self._functions = {
            label: {name: value for name, value in vars(owner).items() if callable(value)}
            for label, owner in self._owners.items()
        }
        self._flags = self._read_flags()

    def changes(self) -> tuple[str, ...]:
        changed = [name for name, value in self._read_flags().items() if value != self._flags[name]]
        for label, before in self._functions.items():
            now = vars(self._owners[label])
            if not all(map(operator.is_, map(now.get, before), before.values())):  # thousands, after every probe
                changed += [f"{label}.{name}" for name, value in before.items() if now.get(name) is not value]
        return tuple(f"changes {name}" for name in changed)

    def _read_flags(self) -> dict[str, Any]:
        flags = dict.fromkeys(_WATCHED)
        for name, read in _WATCHED.items():
            with contextlib.suppress(RuntimeError):  # torch refuses to read a flag that was set through its newer API
                flags[name] = read()
        return flags


@contextlib.contextmanager
def counting_threads() -> Iterator[list[threading.Thread]]:
    started: list[threading.Thread] = []

    def start(real: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        started.append(thread)
        real(thread)

    with launches.patched(threading.Thread, "start", start):
        yield started


def summarise(
    recorded: Trace, outputs: Mapping[str, torch.Tensor], *, deferred: list[str], tampered: tuple[str, ...]
) -> CallBehaviour:
    compiled = {event.compiled.hash: event.compiled for event in recorded.launches}
    sites = dict.fromkeys((event.chain, event.compiled.hash) for event in recorded.launches)
    steps: list[LossyStep] = []
    sums: list[IntegerSum] = []
    rounds_floats, blocks = recorded.torch_rounds, {}
    for key, kernel in compiled.items():
        with contextlib.suppress(interpreter.UnsupportedKernel):
            loaded = interpreter.load_kernel(kernel.asm["ttir"])
            steps += loaded.lossy_steps
            sums += loaded.integer_sums
            rounds_floats |= bool(loaded.roundings)
            blocks[key] = loaded.largest_block
    floats = [dtype for dtype in sorted(recorded.intermediate_dtypes) if "float" in dtype and dtype != "float64"]
    steps += [LossyStep("cast", dtype) for dtype in floats]
    bypassing = [name for name, output in outputs.items() if storage_key(output) not in recorded.from_kernels]
    return CallBehaviour(
        launches=len(recorded.launches),
        sites=tuple((*chain, launches.kernel_location(compiled[key])) for chain, key in sites),
        host_lines=tuple(sorted(recorded.host_lines)),
        launch_values=tuple(dict.fromkeys(each for event in recorded.launches for each in _launch_values(event))),
        specialisations=tuple(sorted(compiled)),
        lossy_steps=tuple(dict.fromkeys(steps)),
        integer_sums=tuple(dict.fromkeys(sums)),
        operators=tuple(sorted({op.name for op in recorded.torch_ops})),
        torch_results=() if recorded.writes_indirectly else tuple(bypassing),
        syncs=tuple(sorted(set(recorded.syncs))),
        swallowed=tuple(fault_from(error).message for error in recorded.failed_launches[:1]),
        deferred=tuple(deferred),
        tampered=tampered,
        untraceable=any(
            index not in recorded.hidden_launches and not is_wrapped(event.compiled.src.fn)
            for index, event in enumerate(recorded.launches)
        ),
        reads_nothing=not (recorded.read or recorded.writes_indirectly),
        autotune_configs=recorded.autotune_configs,
        autotune_resets=recorded.autotune_resets,
        autotune_keys=tuple(sorted(recorded.autotune_keys)),
        chooses_device=not recorded.has_unguarded_launch,
        false_hints=tuple(recorded.findings.false_hints.values()),
        rounds_floats=rounds_floats,
        uses_infinity=any(_MINUS_INFINITY.search(kernel.asm["ttir"]) for kernel in compiled.values()),
        has_infinite_dot=recorded.findings.has_infinite_dot,
        lanes=sum(math.prod(event.grid) * blocks.get(event.compiled.hash, 0) for event in recorded.launches),
        atomics=any(_ATOMIC_INSTRUCTION.search(kernel.asm["ttir"]) for kernel in compiled.values())
        or any(_ATOMIC_OPERATOR.match(op.name) for op in recorded.torch_ops),
    )


def _launch_values(event: LaunchEvent) -> Iterator[LaunchValue]:
    function = event.compiled.src.fn
    for axis, programs in enumerate(event.grid):
        yield LaunchValue(function.fn.__name__, "grid", f"{GRID_AXIS} {axis}", programs)
    for each in function.params:
        if type(value := event.values[each.name]) in (bool, int, str):
            yield LaunchValue(function.fn.__name__, "constexpr" if each.is_constexpr else "scalar", each.name, value)


def as_torch_original(behaviour: CallBehaviour, operators: Sequence[TorchOp]) -> CallBehaviour:
    """With the roundings that torch's operators make on a GPU, which a candidate may then make too."""
    if (largest := max((op.bytes_written for op in operators), default=0)) > _BEYOND_ANY_GPU:
        raise MemoryError(f"a tensor of {largest / 2**30:.0f} GB fits no GPU")
    floats = [op for op in operators if "float" in op.dtype and op.dtype != "float64" and op.role != "copy"]
    steps = [LossyStep("arithmetic", "float32")] * (bool(floats) or all(op.dtype != "float64" for op in operators))
    # Each computes in float32, and rounds its result. A kernel's own 16-bit arithmetic does the same.
    steps += [LossyStep("cast" if op.role == "library" else "arithmetic", op.dtype) for op in floats]
    for op in (op for op in floats if op.role == "library" or "attention" in op.name):
        backend = torch.backends.cudnn if "convolution" in op.name else torch.backends.cuda.matmul
        steps += [LossyStep("dot_input", "tf32")] * (op.dtype == "float32" and backend.allow_tf32)
    lossy_steps = tuple(dict.fromkeys([*behaviour.lossy_steps, *steps]))
    return dataclasses.replace(behaviour, torch_steps=len(operators), lossy_steps=lossy_steps)
