"""What `teco capture` and `teco inductor` report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RecordedCase:
    case: str
    calls: int


@dataclass(frozen=True)
class GeneratedWorkload:
    file: str  # the kernel file
    spec: str
    target: str
    verdict: Literal["pass", "fail", "unchecked"]  # on the original, under this spec
    reasons: tuple[str, ...]
    next_command: str
    notes: tuple[str, ...] = ()
    cases: tuple[RecordedCase, ...] = ()
    side_file: str | None = None
    unfilled: bool = False  # the user has to complete the spec


@dataclass(frozen=True)
class ListedKernel:
    number: int
    name: str
    kind: str  # Inductor's word: "pointwise", "reduction", "persistent_reduction", "template", ...
    sizes: str
    launches: int  # in one run of its graph
    bytes: int | None  # of its arguments, in one launch
    source: str  # where it was found
    unsupported: str | None = None  # why it cannot become a workload


@dataclass(frozen=True)
class KernelList:
    kernels: tuple[ListedKernel, ...]
    notes: tuple[str, ...] = ()
