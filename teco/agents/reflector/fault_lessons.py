"""Lessons from the faults that candidates had, with no model. A lesson's text names no kernel, so kernels share it."""

import re
from collections.abc import Iterator
from typing import Literal

from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.names import release
from teco.knowledge.schema import Attempt, Mistake, RunRecord
from teco.records.run.strategy import TUNING_FAMILIES
from teco.records.text import one_line
from teco.records.verdict import Fault, FaultKind

STATISTICS = "statistics"  # the `author` of lessons and hypotheses that were made without a model

# The kinds that are absent, such as a timeout or a syntax error, say nothing about another kernel.
_RULES: dict[FaultKind, str] = {
    "out_of_resources": "Keep tiles times stages within shared memory: every stage holds a copy of a dot's operands.",
    "wrong_gradient": "Keep the backward pass in step with the forward one, and multiply by the incoming gradient.",
    "wrong_structure": "Return results with the original's dtype, shape, strides and aliasing.",
    "wrong_mutation": "Write to exactly the arguments that the original writes to, and only inside their views.",
    "stale_result": "Cache nothing by a tensor's address or shape: its values change between calls.",
    "unwritten_output": "Write every element of a torch.empty buffer before it is read, and zero what atomics add to.",
    "reused_buffer": "Allocate the result on each call: callers keep earlier results.",
    "wrong_after_warmup": "Keep no counter or scratch between calls: later calls must match the first.",
    "torch_fallback": "Keep all the work in Triton kernels, including small final reductions and fallbacks.",
    "lower_precision": "Keep the original's accumulator and dot precision; a float32 tl.dot defaults to TF32.",
    "input_range": "Keep what stabilises the arithmetic, and assume nothing about the sign or range of the inputs.",
    "size_dependent": "Handle sizes of 1, odd sizes and partial last blocks, or declare the limit in DOMAIN.",
    "ignored_option": "Honour every flag and optional argument, also those that the timed cases never set.",
    "masked_lanes": "Give each masked load an `other` that is neutral for what follows: -inf for a max, 0 for a sum.",
    "out_of_bounds": "Mask every load and store on every axis whose size need not be a multiple of its block.",
    "int32_overflow": "Cast a program id to tl.int64 before multiplying it by a stride.",
    "layout_assumed": "Index with the tensors' own strides, or declare them contiguous in DOMAIN.",
    "autotune_unsafe": "Do not autotune a kernel that accumulates or writes in place: tuning runs it many times.",
    "race": "Let one program write each address, and combine partial results in a second launch or with atomics.",
    "recompiles": "Pass sizes that vary between calls as run-time arguments, not as constexpr.",
    "special_values": "Keep the original's tests for sentinels and zeros, and let a block of -inf give no NaN.",
    "unread_memory": "Mask the loads that the original masks: memory past a length may hold NaN, and 0 * NaN is NaN.",
    "invalid_launch": "Put the largest count on grid axis 0, and give descriptors an allocator and 16-byte strides.",
    "false_hint": "Use tl.multiple_of, tl.max_contiguous and tl.assume only where they hold for every call.",
    "wrong_device": "Keep the original's torch.cuda.device block around every launch.",
    "host_sync": "Read no tensor's value on the host, as .item() does: it stalls the GPU.",
}
_MISSING_ATTRIBUTE = re.compile(r"module '(triton[\w.]*)' has no attribute '(\w{1,60})'")
_CRASH = re.compile(r"PassManager|Pipeline failed|LLVM|ptxas|internal", re.IGNORECASE)
_TYPO = re.compile(r"NameError|UnboundLocal|is not defined|positional argument")


def fault_lessons(run: RunRecord) -> list[Lesson]:
    """One for each rule that the run's candidates broke, with the run as its evidence."""
    lessons: dict[str, Lesson] = {}
    for attempt, mistake in mistakes_of(run):
        if text := _rule(mistake.fault, release(run.triton_version)):
            lesson = Lesson(
                text=text,
                kind=lesson_kind(mistake.fault.kind),
                conditions=Conditions(triton=(release(run.triton_version),) * (mistake.fault.kind == "compile_error")),
                evidence=(fault_evidence(run, attempt, mistake),),
                author=STATISTICS,
            )
            lessons.setdefault(text, lesson)
    return list(lessons.values())


def lesson_kind(fault_kind: str) -> Literal["compile", "correctness"]:
    return "compile" if fault_kind in ("compile_error", "out_of_resources") else "correctness"


def mistakes_of(run: RunRecord) -> Iterator[tuple[Attempt, Mistake]]:
    """The mistakes that could teach something about another kernel, which those of plain tuning cannot."""
    for attempt in run.attempts:
        if attempt.strategy.origin == "model" or attempt.strategy.family not in TUNING_FAMILIES:
            for mistake in attempt.mistakes:
                if mistake.fault.kind in (*_RULES, "compile_error", "wrong_values"):
                    yield attempt, mistake


def fault_evidence(run: RunRecord, attempt: Attempt, mistake: Mistake) -> Evidence:
    outcome = "repaired" if mistake.repaired else "not repaired"
    note = f"{mistake.fault.kind} in {one_line(attempt.strategy.name, 48)}, {outcome}: {complaint(mistake.fault)}"
    return Evidence(run.run_id, note=note, gpu=run.gpu, triton=release(run.triton_version))


def complaint(fault: Fault) -> str:
    """The key line of a fault's message. A compiler's comes last, after the code it quotes, before the launch site."""
    message = re.sub(r" \([^\s:()]+\.py:\d+: .*\)$", "", fault.message.strip())
    lines = [line for line in message.split("\n") if line.strip(" ^")] or [""]
    line = lines[-1] if fault.kind == "compile_error" else lines[0]
    line = re.sub(r"""^\w+Error\((["'])(.*)\1\)$""", r"\2", line.strip())
    return one_line(re.sub(r"(?<![\w.)\]])/(?:[^\s/\"':]+/)+", "", line), 160)


def _rule(fault: Fault, triton: str) -> str | None:
    """None if the fault names nothing to do otherwise, as wrong values do not."""
    if fault.kind != "compile_error":
        return _RULES.get(fault.kind)
    if missing := _MISSING_ATTRIBUTE.search(fault.message):
        module = missing[1].replace("triton.language", "tl")
        return f"Triton {triton} has no {module}.{missing[2]}. Look up what replaces it."
    error = complaint(fault)
    # Only the front end says what is wrong, after a caret under the code. A pass that crashes says only that.
    is_explained = re.search(r"\^\n\s*[^\s(]", fault.message) and len(re.findall(r"\w+", error)) > 2
    if not is_explained or _TYPO.search(fault.message) or _CRASH.search(error):
        return None
    general = re.sub(r"(?<=variable )\w+|(?<=Mismatched type for )\w+", "X", error)
    general = re.sub(r" at index \d+: \d+ and \d+", "", general)
    general = re.sub(r"<\[[^>]*>|\[[\d, ']+\]|\([\d, ]+\)", "[...]", general)  # types and shapes
    return f"Avoid what Triton {triton} refuses to compile: {general.rstrip('.')}."
