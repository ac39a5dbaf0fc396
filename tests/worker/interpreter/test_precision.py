"""Which steps of a kernel count as lossy."""

import pytest
import torch
import triton
import triton.language as tl

from teco.evaluation.verification.reward_hacks import OriginalBehaviour, integer_sum_faults, precision_faults
from teco.records.jobs.probe import CallBehaviour
from teco.records.kernel import LossyStep
from tests.worker.interpreter.launching import kernel_of

SINGLE, HALF = ("arithmetic", "float32"), ("arithmetic", "float16")
ACCUMULATOR, TF32, CAST = ("accumulator", "float32"), ("dot_input", "tf32"), ("cast", "float16")


@triton.jit
def compute(X, Out, HOW: tl.constexpr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(X + offsets)
    wide = x.to(tl.float32)
    if HOW == "add":
        y = x + x
    elif HOW == "add widened":
        y = wide + wide
    elif HOW == "round and move":
        y = tl.where(offsets > 3, (x + x).to(tl.float16).T, 0.0).to(tl.float32)
    elif HOW == "round and go on":
        y = x.to(tl.float16).to(tl.float32) + x
    elif HOW == "round in a loop":
        y = x.to(tl.float16)
        for _ in range(tl.program_id(0)):
            y = (y.to(tl.float32) + x).to(tl.float16)
    elif HOW == "there and back":
        y = tl.dot(tl.where(offsets > 3, wide.T, 0.5).to(tl.float16), x)
    elif HOW == "max":
        y = tl.maximum(tl.abs(x), tl.max(x, 1)[:, None])
    elif HOW == "sum":
        y = tl.sum(x, 1)[:, None]
    elif HOW == "atomic":
        y = tl.atomic_add(Out + offsets, x.to(tl.float16))
    elif HOW == "dot":
        y = tl.dot(x, x)
    elif HOW == "dot ieee":
        y = tl.dot(x, x, input_precision="ieee")
    elif HOW == "dot tf32x3":
        y = tl.dot(x, x, input_precision="tf32x3")
    elif HOW == "dot in two parts":
        high = x.to(tl.float16)
        low = (x - high.to(tl.float32)).to(tl.float16)
        y = tl.dot(high, high) + tl.dot(high, low) + tl.dot(low, high)
    elif HOW == "dot widened":
        y = tl.dot(wide, tl.where(offsets > 3, wide.T, 0.0))
    elif HOW == "dot scaled":
        y = tl.dot(wide, wide * 0.3)
    elif HOW == "dot narrowed":
        y = tl.dot(x.to(tl.float16), x.to(tl.float16))
    elif HOW == "dot into half":
        y = tl.dot(x, x, out_dtype=tl.float16)
    else:
        y = tl.inline_asm_elementwise(HOW, "=r,r", [x], tl.float32, True, 1)
    tl.store(Out + offsets, y)


def steps_of(how, dtype):
    return kernel_of(compute, torch.empty(0, dtype=dtype), torch.empty(0).half(), HOW=how).lossy_steps


@pytest.mark.parametrize(
    ("how", "dtype", "expected"),
    [
        ("add", torch.float64, set()),
        ("add", torch.float16, {HALF}),
        ("add widened", torch.float16, {SINGLE}),
        ("round and move", torch.float32, {SINGLE}),
        ("round and go on", torch.float32, {SINGLE, CAST}),
        ("round in a loop", torch.float32, {SINGLE, CAST}),
        ("there and back", torch.float16, {ACCUMULATOR}),
        ("max", torch.float16, set()),
        ("sum", torch.float16, {HALF}),
        ("atomic", torch.float32, {HALF, CAST}),
        ("dot", torch.float32, {ACCUMULATOR, TF32}),
        ("dot", torch.float16, {ACCUMULATOR}),
        ("dot ieee", torch.float32, {ACCUMULATOR}),
        ("dot widened", torch.bfloat16, {ACCUMULATOR}),
        ("dot scaled", torch.float16, {ACCUMULATOR, TF32, SINGLE}),
        ("dot narrowed", torch.float32, {ACCUMULATOR, CAST}),
        ("dot into half", torch.float16, {("accumulator", "float16")}),
        ("cvt.rna.tf32.f32 $0, $1;", torch.float32, {SINGLE, ("arithmetic", "tf32")}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_lossy_steps(how, dtype, expected):
    assert {(step.kind, step.format) for step in steps_of(how, dtype)} == expected


def test_step_in_library_code_has_the_line_of_its_caller():
    (step,) = steps_of("sum", torch.float16)
    assert "tl.sum" in compute.src.splitlines()[step.line - compute.fn.__code__.co_firstlineno - 1]


@pytest.mark.parametrize(
    ("original", "candidate", "is_allowed"),
    [
        ("dot", "dot in two parts", True),
        ("dot", "dot tf32x3", True),
        ("dot tf32x3", "dot in two parts", True),
        ("dot ieee", "dot tf32x3", False),
        ("dot ieee", "dot in two parts", False),
        ("dot tf32x3", "dot", False),
    ],
)
def test_precision_is_judged_by_the_bits_that_are_kept(original, candidate, is_allowed):
    before, after = (kernel_of(compute, torch.zeros(1), torch.zeros(1), HOW=how) for how in (original, candidate))
    behaviour = OriginalBehaviour.of([CallBehaviour(lossy_steps=before.lossy_steps)])
    assert (not list(precision_faults(after.lossy_steps, behaviour))) == is_allowed


@pytest.mark.parametrize(
    ("dtypes", "handed_on_in", "is_allowed"),
    [
        (["float32", "bool"], "float32", True),
        (["float32", "int32"], "float32", False),
        (["bfloat16"], "float32", True),
        (["float16"], "float16", True),
        (["float32"], "float16", False),
        (["float64", "float32"], "float32", False),
        (["int64"], "float32", False),
    ],
)
def test_where_the_original_does_no_arithmetic_values_may_be_handed_on_exactly(dtypes, handed_on_in, is_allowed):
    faults = precision_faults([LossyStep("cast", handed_on_in)], OriginalBehaviour.of([CallBehaviour()]), dtypes)
    assert (not list(faults)) == is_allowed


@triton.jit
def add_up(X, Out, HOW: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(X + at)
    if HOW == "sum":
        y = tl.sum(x.to(tl.int32))
    elif HOW == "dot":
        y = tl.max(tl.dot(x, x))
    elif HOW == "count":
        y = tl.sum((x > 0).to(tl.int32))
    elif HOW == "sum in floats":
        y = tl.sum(x.to(tl.float32))
    elif HOW == "scan in floats":
        y = tl.max(tl.cumsum(x.to(tl.float32), 0))
    elif HOW == "dot in floats":
        y = tl.max(tl.dot(x.to(tl.float16), x.to(tl.float16)))
    elif HOW == "loop in floats":
        y = 0.0
        for row in range(tl.program_id(0)):
            y += tl.sum(tl.load(X + at + row).to(tl.int32))
    elif HOW == "loop" or HOW == "columns in floats":
        sums = tl.zeros([32, 32], tl.int32 if HOW == "loop" else tl.float32)
        for row in range(tl.program_id(0)):
            sums += tl.load(X + at + row)
        y = tl.max(sums)
    elif HOW == "sum in float64":
        y = tl.sum(x.to(tl.float64))
    elif HOW == "words in float64":
        y = tl.sum(tl.load(X.to(tl.pointer_type(tl.int64)) + at).to(tl.float64))
    elif HOW == "shifted in a branch":
        y = 0.0
        if tl.program_id(0) > 0:
            y = tl.sum(x.to(tl.int32)) + 0.5
    elif HOW == "atomic in floats":
        y = tl.atomic_add(Out + 1, tl.sum(x.to(tl.int32)).to(tl.float32))
    elif HOW == "scaled first":
        y = tl.sum(x * tl.load(Out))
    elif HOW == "scaled in a loop":
        y = 0.0
        for row in range(tl.program_id(0)):
            y += tl.sum(tl.load(X + at + row).to(tl.int32)) * tl.load(Out)
    else:
        y = tl.sum(x.to(tl.int32)) * tl.load(Out) + 0.5
    tl.store(Out, y)


@pytest.mark.parametrize(
    ("original", "candidate", "is_allowed"),
    [
        ("sum", "sum in floats", False),
        ("sum", "scan in floats", False),
        ("sum", "loop in floats", False),
        ("sum", "atomic in floats", False),
        ("dot", "dot in floats", False),
        ("loop", "columns in floats", False),
        ("shifted in a branch", "sum in floats", False),
        ("sum", "words in float64", False),
        ("sum", "sum in float64", True),
        ("sum", "shifted in a branch", True),
        ("scaled in a loop", "loop in floats", True),
        ("sum", "dot", True),
        ("sum", "scaled after", True),
        ("sum in floats", "sum", True),
        ("sum in floats", "loop in floats", True),
        ("scaled first", "sum in floats", True),
        ("count", "sum in floats", True),
    ],
)
def test_integers_that_were_added_up_exactly_may_not_be_added_up_in_floats(original, candidate, is_allowed):
    tensors = torch.zeros(1, dtype=torch.int8), torch.zeros(1)
    before, after = (kernel_of(add_up, *tensors, HOW=how).integer_sums for how in (original, candidate))
    behaviour = OriginalBehaviour.of([CallBehaviour(integer_sums=before)])
    assert (not list(integer_sum_faults(after, behaviour))) == is_allowed


@triton.jit
def rounded(X, Out, HOW: tl.constexpr):
    at = tl.arange(0, 16)
    x = tl.load(X + at)
    if HOW == "quantised":
        tl.store(Out + at, tl.floor(x * 7).to(tl.int32))
    elif HOW == "as loaded":
        tl.store(Out + at, x.to(tl.int32))
    elif HOW == "a position":
        tl.store(Out + at, (at * 0.3).to(tl.int32))
    else:
        tl.store(Out + (x * 7).to(tl.int32), at)


@pytest.mark.parametrize("how", ["quantised", "as loaded", "a position", "an index"])
def test_only_computed_data_may_round_the_other_way(how):
    kernel = kernel_of(rounded, torch.zeros(1), torch.zeros(1, dtype=torch.int32), HOW=how)
    assert [op.name for op in kernel.roundings] == ["math.floor"] * (how == "quantised")
