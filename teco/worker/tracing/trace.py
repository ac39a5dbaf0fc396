"""Collects what one call does: its launches, its torch operators, and where its data flows."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from teco.records.kernel import Hazard, Location
from teco.records.profile import ChosenConfig
from teco.records.work import TorchOp
from teco.worker.tracing.findings import Findings


@dataclass(frozen=True)
class LaunchEvent:
    compiled: Any  # Triton's CompiledKernel
    grid: tuple[int, int, int]
    values: dict[str, Any]  # every parameter of the kernel
    passed: tuple[tuple[str, Any], ...]  # the arguments of its IR function, in order
    chain: tuple[Location, ...] = ()
    config: ChosenConfig | None = None  # if an autotuner made it
    from_kernels: frozenset[int] = frozenset()  # the storages that earlier launches of the call filled


@dataclass
class Trace:
    """The launches, torch operators, hazards and data flow of one call."""

    launches: list[LaunchEvent] = field(default_factory=list)
    torch_ops: list[TorchOp] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    syncs: list[str] = field(default_factory=list)
    failed_launches: list[BaseException] = field(default_factory=list)
    hidden_launches: set[int] = field(default_factory=set)  # by index: inside an operator that torch never traces
    host_lines: set[int] = field(default_factory=set)
    autotune_configs: int = 0
    autotune_resets: bool = False
    autotune_keys: set[str] = field(default_factory=set)
    device_guards: int = 0  # how many `torch.cuda.device` blocks are open
    has_unguarded_launch: bool = False
    findings: Findings = field(default_factory=Findings)
    torch_rounds: bool = False  # PyTorch code rounds floats to integers
    writes_indirectly: bool = False  # through a pointer from memory, so any storage may have been written
    # Storages, by `storage_key`.
    from_kernels: set[int] = field(default_factory=set)  # hold something that a kernel computed
    read: set[int] = field(default_factory=set)
    read_by_torch: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    written_by_torch: set[int] = field(default_factory=set)
    rounded: dict[int, str] = field(default_factory=dict)  # hold computed values, in the given dtype
    # Dtypes that a value was rounded to between two steps. No single kernel's IR shows this.
    intermediate_dtypes: set[str] = field(default_factory=set)

    def note_reads(self, storages: set[int]) -> None:
        self.read |= storages
        self.intermediate_dtypes.update(self.rounded[key] for key in storages if key in self.rounded)


_active: Trace | None = None


def active() -> Trace | None:
    return _active


@contextlib.contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    """Process-wide, since CUDA's backward pass runs on another thread. None pauses the recording."""
    global _active
    outer, _active = _active, trace
    try:
        yield
    finally:
        _active = outer
