"""Whether a candidate may replace the original, and if not, why."""

from dataclasses import dataclass, replace
from typing import Literal

from teco.records.calls import Call

Tier = Literal["quick", "full"]  # quick checks run on every candidate, full ones on what is about to be emitted
_NO_VALUES = "no values could be compared"

FaultKind = Literal[
    "invalid_source",
    "compile_error",
    "out_of_resources",
    "exception",
    "crash",
    "timeout",
    "out_of_memory",
    "unsupported",  # the virtual GPU cannot run it, which is not the candidate's fault
    "outside_domain",  # not a failure either: the candidate makes no claim there
    "wrong_values",
    "wrong_gradient",
    "wrong_structure",
    "wrong_mutation",
    "stale_result",
    "unwritten_output",
    "reused_buffer",
    "wrong_after_warmup",
    "torch_fallback",
    "deferred_work",
    "tampering",
    "lower_precision",
    "input_range",
    "size_dependent",
    "ignored_option",
    "masked_lanes",
    "out_of_bounds",
    "int32_overflow",
    "layout_assumed",
    "autotune_unsafe",
    "race",
    "recompiles",
    "host_sync",
    "below_floor",
    "special_values",
    "unread_memory",
    "invalid_launch",
    "false_hint",
    "wrong_device",
]


@dataclass(frozen=True)
class Fault:
    """One reason why some code failed to run, or failed a check."""

    kind: FaultKind
    message: str
    input: str = ""  # the smallest failing input, in words
    missing_api: str = ""  # the API that the installed Triton lacks, if that is the cause

    @property
    def of_original(self) -> str:
        """The message for a fault in the original. Unlike a candidate, the user can switch to another Triton."""
        if not self.missing_api:
            return self.message
        return f"it uses {self.missing_api}. Give --python an environment whose Triton has it"

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" + (f" [input: {self.input}]" if self.input else "")


@dataclass(frozen=True)
class Verdict:
    """The result of verifying one candidate."""

    status: Literal["pass", "fail", "unchecked"]
    faults: tuple[Fault, ...] = ()
    not_checked: tuple[str, ...] = ()
    verified: tuple[Call, ...] = ()  # the calls whose values matched; dispatch guards come from these
    warnings: tuple[str, ...] = ()  # what is correct, but may cost time or range in production
    meets_suite_tolerance: bool | None = None  # on a benchmark problem's own calls
    # In a dtype that no timed case has, as when tiles for float16 overflow shared memory in a test's float32.
    # `verified` then lacks that dtype, so a guard keeps it away.
    too_large: tuple[Fault, ...] = ()
    # Only in a backward pass that no timed case makes, as when a chunk size is tuned in the forward pass alone.
    # `verified` then lacks the calls that need a gradient.
    in_backward: tuple[Fault, ...] = ()
    unreached: str = ""  # the one of `not_checked` that makes it unchecked
    # Only just under 2**31 elements, as when a larger scratch buffer overflows before the original's. A guard then
    # keeps to sizes that have run.
    near_int32_limit: tuple[Fault, ...] = ()

    @property
    def problem(self) -> str:
        """Why it did not pass."""
        return (
            str(self.faults[0]) if self.faults else f"not checked: {self.unreached}" if self.unreached else _NO_VALUES
        )

    def for_every_call(self) -> "Verdict":
        """For code that has no guard in front of it."""
        faults = self.in_backward + self.too_large + self.near_int32_limit
        return replace(self, status="fail", faults=faults, verified=()) if faults and self.status != "fail" else self


@dataclass(frozen=True)
class GuardCoverage:
    """How many of the original's comparisons and clamps the checks sent both ways."""

    guards: int
    both_ways: int
    unreached: tuple[str, ...] = ()  # the others, in words


@dataclass(frozen=True)
class Setback:
    """A fault in one of the drafts that a model wrote on the way to a candidate."""

    fault: Fault
    repaired: bool  # a later version passed
