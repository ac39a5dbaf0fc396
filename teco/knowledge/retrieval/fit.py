"""Whether a worked example fits a kernel: the same thing limits both, and their code allows the same change.

What the two kernels compute matters only among examples that fit. The rules were set on the even half of the labels
in benchmarks/recall_fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from teco.knowledge.schema import KernelCharacteristics
from teco.knowledge.storage.run_index import ExampleDigest, RunDigest
from teco.records.profile import Finding

_LEAST_SEVERITY = 0.2
_LEAST_SEVERITY_IF_ALIKE = 0.07  # where the structure is the same, and nothing is worse
_UNDIAGNOSED = 0.35  # the severity of a waste that shows in the code, and in no finding
_OWN = 10.0  # more than any other kernel's example scores
_DEAD_END_WORTH = 0.2  # about that of a gain of 1.5x
_DEAD_END_LIKENESS = 0.5  # a failure says less about another kernel than a success does

# By family, the traits that a change of it works on. A kernel needs those that the example's had.
_WORKS_ON = {
    "split_reduction": ("long_loop", "loop_reduction", "carried_state", "independent_trips"),
    "finer_grid": ("long_loop", "carried_state", "independent_trips", "multiply_sum"),
    "pipelining": ("long_loop", "loop_reduction", "carried_state"),
    "single_pass": ("repeated_passes",),
    "fusion": ("torch_arithmetic", "multi_launch", "host_loop"),
    "remove_host_work": ("torch_copies",),
    "tensor_cores": ("multiply_sum", "online_softmax"),
    "native_dot_inputs": ("dot",),
    "program_order": ("dot",),
    "skip_work": ("masked_trips", "idle_programs"),
    "fewer_atomics": ("atomics", "gather"),
    "register_pressure": ("no_loop",),
}
# And those that stand in its way. A kernel may have them only if the example's did.
_HINDERED_BY = {
    "split_reduction": ("carried_state",),
    "finer_grid": ("carried_state", "block_scan"),
    "tensor_cores": ("dot",),
    "coalescing": ("dot",),
    "rows_per_program": ("dot",),
    "fusion": ("carried_state",),
}
_SHOWS_WASTE = {"masked_trips", "idle_programs", "host_loop", "multiply_sum"}


@dataclass(frozen=True)
class KernelAsked:
    """A kernel for which examples are sought, with its diagnosis."""

    characteristics: KernelCharacteristics
    findings: Sequence[Finding] = ()
    fingerprint: str = ""  # if given, that kernel's own examples all fit


def fit(kernel: KernelAsked, example: ExampleDigest, run: RunDigest) -> float:
    """0 if it does not fit. Otherwise more for a worse symptom, a larger gain and a closer kernel."""
    if kernel.fingerprint == run.fingerprint:
        return _OWN * example.gain
    own, other = set(kernel.characteristics.structure), set(example.structure)
    needed = other.intersection(_WORKS_ON.get(example.family, ()))
    if not needed <= own or (own - other).intersection(_HINDERED_BY.get(example.family, ())):
        return 0.0
    likeness = _overlap(own, other)
    if example.symptoms:
        severity = _severity(kernel.findings, example, any_finding=bool(needed & {"torch_copies", "torch_arithmetic"}))
    else:
        severity = _UNDIAGNOSED * bool(example.won and needed & _SHOWS_WASTE)
    is_alike = likeness == 1 and all(severity >= each.severity for each in kernel.findings)
    if severity < (_LEAST_SEVERITY_IF_ALIKE if is_alike else _LEAST_SEVERITY):
        return 0.0
    if not (example.won or likeness >= _DEAD_END_LIKENESS):
        return 0.0
    promise = 1 - 1 / math.sqrt(max(example.gain, 1.0)) if example.won else _DEAD_END_WORTH
    return severity * promise * closeness(kernel, example, run) ** 2


def closeness(kernel: KernelAsked, example: ExampleDigest, run: RunDigest) -> float:
    """Of their structure and, less so, of what they compute."""
    own = kernel.characteristics
    kinship = _overlap({*own.operation}, {*run.characteristics.operation})
    return 0.25 + _overlap({*own.structure}, {*example.structure}) + kinship / 2


def _severity(findings: Sequence[Finding], example: ExampleDigest, *, any_finding: bool) -> float:
    """Of the example's symptom in this kernel. Torch's operators show as traffic if large, and as launches if small."""
    same = (each for each in findings if any_finding or each.name in example.symptoms[:1])
    return max((each.severity for each in same if example.family in each.families), default=0.0)


def _overlap(one: set[str], other: set[str]) -> float:
    return len(one & other) / len(one | other) if one | other else 0.0
