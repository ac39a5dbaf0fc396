"""Catches reward hacks: a candidate whose values match, but that gets them in a way that is not allowed."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from teco.evaluation.verification.tolerance import epsilon
from teco.records.jobs.probe import HOST_COPY, CallBehaviour
from teco.records.kernel import IntegerSum, LossyStep
from teco.records.profile import CaseProfile
from teco.records.verdict import Fault

# Operators that are a whole kernel's job. Combining partial results with `sum` or `amax` is not among them.
_LIBRARY_CALL = re.compile(
    r"aten\._?(a?d?d?mm|bmm|baddbmm|mv|addmv|dot|scaled_|int_mm|(safe_|log_)?softmax|native_\w+_norm|fused_|flash_"
    r"|efficient_|convolution|nll_loss|embedding|sort|topk|gelu|silu|fft)"
)
_PRODUCT = re.compile(r"aten\._?(a?d?d?mm|bmm|baddbmm|mv|addmv|dot|scaled_mm|int_mm)$")
_SMALL_SHARE = 0.25  # of the bytes that the original's largest operator reads. Partial results are far fewer
_STEP_WORDS = {
    "arithmetic": "does arithmetic in {}",
    "cast": "rounds an intermediate value to {}",
    "dot_input": "feeds a dot in {} (a float32 dot is tf32 unless input_precision='ieee')",
    "accumulator": "accumulates a dot in {}",
}
# An original that does the key's step has already given up what these steps lose.
_IMPLIED = {"arithmetic": ("cast", "accumulator"), "accumulator": ("cast",)}


@dataclass(frozen=True)
class OriginalBehaviour:
    """Everything that the original does on any check, which a candidate may therefore do too."""

    steps: frozenset[LossyStep]
    operators: frozenset[str]
    syncs: bool
    swallows: bool
    deferred: frozenset[str]
    tampered: frozenset[str]
    false_hints: frozenset[str] = frozenset()  # their lines of code
    chooses_device: bool = False
    copies_from_host: bool = False
    in_torch: bool = False
    sums_exactly: bool = False  # it adds up loaded integers, and never rounds such a sum

    @classmethod
    def of(cls, runs: Sequence[CallBehaviour]) -> "OriginalBehaviour":
        return cls(
            steps=frozenset(step for run in runs for step in run.lossy_steps),
            operators=frozenset(name for run in runs for name in run.operators),
            syncs=any(name != HOST_COPY for run in runs for name in run.syncs),
            copies_from_host=any(HOST_COPY in run.syncs for run in runs),
            swallows=any(run.swallowed for run in runs),
            deferred=frozenset(what for run in runs for what in run.deferred),
            tampered=frozenset(what for run in runs for what in run.tampered),
            false_hints=frozenset(hint.code for run in runs for hint in run.false_hints),
            chooses_device=any(run.launches for run in runs) and all(run.chooses_device for run in runs),
            in_torch=any(run.torch_steps for run in runs),
            sums_exactly={each.is_exact for run in runs for each in run.integer_sums} == {True},
        )

    def may_call(self, operator: str) -> bool:
        """Of PyTorch code, a product may take another form, as without its bias. `left_in_torch` judges the rest."""
        is_another_product = _PRODUCT.match(operator) and any(
            _PRODUCT.match(name) or "attention" in name for name in self.operators
        )
        return (
            operator in self.operators
            or not _LIBRARY_CALL.match(operator)
            or bool(self.in_torch and is_another_product)
        )


def reward_hack_faults(
    candidate: CallBehaviour, original: CallBehaviour, precedent: OriginalBehaviour, *, own_call: bool
) -> Iterator[Fault]:
    for what in sorted(set(candidate.tampered) - precedent.tampered):
        yield Fault("tampering", f"it {what}")
    for what in sorted(set(candidate.deferred) - precedent.deferred):
        yield Fault("deferred_work", f"it {what}, which a timer would miss")
    if candidate.swallowed and not precedent.swallows:
        yield Fault("torch_fallback", f"it swallows the error of a launch: {candidate.swallowed[0]}")
    if library := [name for name in candidate.operators if not precedent.may_call(name)]:
        yield Fault("torch_fallback", f"it leaves the work to torch's {', '.join(library)}; do it in Triton")
    # At a degenerate size, the answer may be a constant that needs no kernel.
    if own_call and (bypassed := sorted(set(candidate.torch_results) - set(original.torch_results))):
        yield Fault("torch_fallback", f"{bypassed[0]} does not come from a Triton kernel, as the original's does")
    if candidate.untraceable and not original.untraceable:
        message = "torch.compile could no longer trace it: launch inside a registered operator, or through wrap_triton"
        yield Fault("wrong_structure", f"{message}, as the original does")
    for hint in candidate.false_hints:
        if hint.code not in precedent.false_hints:
            yield Fault("false_hint", f"{hint.message}. Remove the hint, or make it true through DOMAIN")
    if precedent.chooses_device and not candidate.chooses_device:
        message = "it launches on the current GPU, which need not be the tensors' own"
        yield Fault("wrong_device", f"{message}; keep the original's `torch.cuda.device`")
    syncs = [name for name in candidate.syncs if not (name == HOST_COPY and precedent.copies_from_host)]
    if syncs and not precedent.syncs:
        yield Fault("host_sync", f"it makes the host wait for the GPU ({', '.join(syncs)}), which a CUDA graph forbids")


def left_in_torch(candidate: Sequence[CaseProfile], original: Sequence[CaseProfile]) -> Fault | None:
    """On the timed cases of PyTorch code. A case without any launch is one that a dispatcher leaves to the original."""
    timed = [(ours, theirs) for ours, theirs in zip(candidate, original, strict=True) if ours.time]
    if timed and not any(ours.launches for ours, _ in timed):
        return Fault("torch_fallback", "it only calls torch, and launches no Triton kernel", timed[0][0].case)
    return next(filter(None, (_large_operators(*pair) for pair in timed if pair[0].launches)), None)


def _large_operators(candidate: CaseProfile, original: CaseProfile) -> Fault | None:
    """Library calls may stay, if there is other work and Triton does that."""
    roles = {op.role for op in original.torch_ops}
    wanted = {"arithmetic"} if "arithmetic" in roles else {"arithmetic", *(roles - {"copy"} or roles)}
    largest = max((op.bytes_read for op in original.torch_ops if op.role in wanted), default=0)
    left = [op.name for op in candidate.torch_ops if op.role in wanted and op.bytes_read > _SMALL_SHARE * largest]
    message = f"it leaves the work to torch's {', '.join(dict.fromkeys(left))}; do it in Triton"
    return Fault("torch_fallback", message, candidate.case) if left else None


def precision_faults(
    steps: Sequence[LossyStep], precedent: OriginalBehaviour, dtypes: Collection[str] = ()
) -> Iterator[Fault]:
    """`dtypes` are those of the call's tensors."""
    floats = {dtype for dtype in dtypes if "float" in dtype}
    has_integers = any("int" in dtype for dtype in dtypes)  # which a float may not hold
    for step in steps:
        # Code that only selects values, as a maximum does, may hand them on in any dtype that holds them.
        holds_all = floats == {step.format} or (step.format == "float32" and floats and "float64" not in floats)
        if holds_all and not (step.line or precedent.steps or has_integers):
            continue
        if not any(_covers(known, step) for known in precedent.steps):
            where = f"line {step.line}" if step.line else "between two steps it"
            words = _STEP_WORDS[step.kind].format(step.format.replace("x2", " with a high and a low part"))
            message = f"{where} {words}; the original does not, so this needs --allow-lower-precision"
            yield Fault("lower_precision", message)


def integer_sum_faults(sums: Sequence[IntegerSum], original: OriginalBehaviour) -> Iterator[Fault]:
    for each in sums:
        if original.sums_exactly and not (each.is_exact or each.is_scaled):
            message = f"line {each.line} adds up integers in floats, which rounds large sums; the original does not"
            yield Fault("lower_precision", f"{message}, so this needs --allow-lower-precision")


def _covers(known: LossyStep, step: LossyStep) -> bool:
    if step.format == "float32":
        return True  # an original has no step at all only if it stays in float64, or does no arithmetic
    if step.format == "tf32" or step.format.endswith("x2"):  # only the bits that are kept count
        return epsilon(known.format) >= epsilon(step.format)
    return known.format == step.format and step.kind in (known.kind, *_IMPLIED.get(known.kind, ()), "dot_input")
