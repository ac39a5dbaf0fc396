"""Whether a candidate may replace the original, and if not, why."""

from dataclasses import dataclass
from typing import Literal

from teco.records.calls import Call

Tier = Literal["quick", "full"]  # on every candidate; on whatever is about to be emitted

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
]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    input: str = ""  # the smallest failing input, in words
    missing_api: str = ""  # where the cause is the version of Triton: what the code asked of it in vain, in words

    @property
    def of_original(self) -> str:
        """The message for the owner of an original, who can change Triton. A candidate has to do with this one."""
        if not self.missing_api:
            return self.message
        return f"it uses {self.missing_api}. Give --python an environment whose Triton has it"

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" + (f" [input: {self.input}]" if self.input else "")


@dataclass(frozen=True)
class Verdict:
    status: Literal["pass", "fail", "unchecked"]
    faults: tuple[Fault, ...] = ()
    not_checked: tuple[str, ...] = ()
    verified: tuple[Call, ...] = ()  # the calls whose values matched; dispatch guards come from these


@dataclass(frozen=True)
class Setback:
    """A fault that a model met while writing."""

    fault: Fault
    repaired: bool  # a later version passed
