"""Says what the checks could not establish, for a verdict's `not_checked`."""

from collections.abc import Iterator, Sequence

from teco.evaluation.verification import real_gpu
from teco.evaluation.verification.baseline import NO_DEFINED_VALUE, Expectation
from teco.evaluation.verification.coverage import summarise_coverage
from teco.records.text import one_line
from teco.records.verdict import Fault, GuardCoverage, Tier
from teco.records.workload import Workload

_MOST_UNREACHED = 3  # guards that are named among the gaps
_MAY_COME_FROM_SHRINKING = (
    "whether this is a fault of the original or of the guess by which its call was shrunk, "
    "which editing the spec would settle"
)
_BLIND = "the check could not tell a wrong result from a right one"
VIRTUAL_GPU_LIMITS = (
    "nothing ran on a real GPU: values come from executing the compiler's IR, at reduced sizes",
    "races between the threads of one program, and the accuracy of the hardware's approximate math",
)


def not_checked(
    expectations: Sequence[Expectation], tier: Tier, workload: Workload, *, has_real_gpu: bool
) -> Iterator[str]:
    if not has_real_gpu:
        yield from VIRTUAL_GPU_LIMITS
    if workload.in_torch:
        yield "whether every comparison and clamp inside torch's operators went both ways"
    yield from skipped_checks(expectations)
    yield from (f"{item}, which the spec says never occurs" for item in workload.never)
    unreached = coverage_of(expectations).unreached if tier == "full" else ()
    yield from (f"a guard that no input sent both ways: {text}" for text in unreached[:_MOST_UNREACHED])
    if len(unreached) > _MOST_UNREACHED:
        yield f"{len(unreached) - _MOST_UNREACHED} more such guards, which `teco check` lists"
    known = {fault.kind for item in expectations if item.check.own and not item.doubted for fault in item.unsound}
    doubts = [fault for item in expectations if item.doubted for fault in item.unsound if fault.kind not in known]
    yield from (f"{_MAY_COME_FROM_SHRINKING}: {one_line(str(fault), 400)}" for fault in doubts[:1])
    huge = [item for item in expectations if item.check.means == "int32_overflow" and not item.check.optional]
    if huge and all(item.dropped for item in huge):
        yield "tensors of over 2**31 elements, which the original cannot address either"
    usable = [item for item in expectations if not item.dropped]
    yield from dict.fromkeys(f"{_BLIND} in {reason}" for item in usable if item.check.own for reason in item.blind)
    if any(e.file and e.tensor and e.stored_shape != e.tensor.shape for item in usable for e in item.seen.effects):
        yield "very large tensors in full: evenly spaced rows were compared, with the first and the last"


def skipped_checks(expectations: Sequence[Expectation]) -> Iterator[str]:
    """One line for each kind of check, with its first skipped input as the example."""
    dropped: dict[str, list[tuple[Expectation, Fault]]] = {}
    for item in expectations:
        if item.dropped and not item.check.optional and (item.check.own or item.check.means != "int32_overflow"):
            dropped.setdefault(_subject_of(item), []).append((item, item.dropped))
    for subject, ((item, fault), *others) in dropped.items():
        cause = "the original fails on this input"
        if fault.kind == "unsupported":
            cause = _BLIND if item.is_blind else "the original gives no result to compare with"
        more = f" and {len(others)} more" if others else ""
        # A compiler's complaint comes last.
        reason = one_line(fault.of_original.strip().rpartition("\n")[2], 160)
        if fault.kind == "layout_assumed":
            reason = "it seems to assume contiguous tensors, as the same values in another layout change its result"
        advice = ". A `compare` in the spec can set the tolerance" * (
            item.is_blind and fault.message != NO_DEFINED_VALUE
        )
        yield f"{subject} skipped, because {cause} ({fault.input}{more}): {reason}{advice}"


def coverage_of(expectations: Sequence[Expectation]) -> GuardCoverage:
    return summarise_coverage(guard for item in expectations if not item.dropped for guard in item.seen.guards)


def _subject_of(item: Expectation) -> str:
    if item.seen == real_gpu.NOT_RUN:
        return "calls on the real GPU"
    if item.check.own:
        return "the workload's own calls"
    subjects = {"size_dependent": "sizes", "input_range": "value ranges", "layout_assumed": "layouts"}
    return subjects.get(item.check.means, "calls")
