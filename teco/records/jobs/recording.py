"""The recorder's plan and log. It runs in the user's program, and writes these as JSON without importing them."""

from dataclasses import dataclass
from typing import Literal

from teco.records.calls import Scalar

PLAN_FILE, LOG_FILE = "plan.json", "calls.jsonl"


@dataclass(frozen=True)
class RecordingPlan:
    """What to record: one function, or the entry points of a file. One of `module` and `file` is set."""

    name: str  # "softmax" or "Softmax.apply"; empty with `entries`
    module: str = ""
    file: str = ""
    entries: tuple[str, ...] = ()  # the functions that may launch a kernel
    virtual_gpu: str = ""  # stands in where the command finds no real one
    skips_timing: bool = False  # benchmarks make each call once
    boot_file: str = ""  # the worker's, from which the virtual GPU is imported
    in_torch: bool = False  # calls of the `entries` count though they launch no Triton


@dataclass(frozen=True)
class RecordedTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    requires_grad: bool = False
    on_cpu: bool = False
    aligned: bool = True
    # Of a sample of the finite values. Integers have their true range.
    low: int | float | None = None
    high: int | float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    contents: str = ""  # a file of native int64: an integer tensor's values, or the first of them
    computed: bool = True  # false if the virtual GPU skipped the work that gives these integers
    minus_infinity_share: float = 0.0
    nan_share: float = 0.0


@dataclass(frozen=True)
class RecordedValue:
    kind: Literal[
        "tensor", "same", "scalar", "torch", "tuple", "list", "dict", "record", "object", "module", "member", "opaque"
    ]
    key: Scalar = None  # in its container
    # A scalar itself, a name in torch, a "module:Class", or for "same" which of the call's tensors it repeats.
    value: Scalar = None
    tensor: RecordedTensor | None = None
    items: tuple["RecordedValue", ...] = ()  # of a tensor: those whose addresses it holds


@dataclass(frozen=True)
class RecordedCall:
    arguments: tuple[RecordedValue, ...]
    by_keyword: bool = False
    family: str = ""  # equal for calls that differ only in integer arguments
    autocast: bool = False
    function: str = ""
    point: int | None = None  # which point of a benchmark made it, if one did


@dataclass(frozen=True)
class LogEntry:
    """A line of the log: a call, the definition of a function, or something that went wrong."""

    key: str = ""  # equal for equal calls
    call: RecordedCall | None = None  # only the first time in a process
    crowded: bool = False  # its family has too many distinct calls, so those with similar integers share a key
    file: str = ""  # where the function is defined
    module: str = ""
    name: str = ""
    python: str = ""
    problem: str = ""  # why a call was left out
    failure: str = ""  # of a test or a benchmark
    is_underway: bool = False  # a new kind of call has begun, and may autotune for minutes
    namesake: str = ""  # a different copy of the file, which the command loaded and which is not recorded
