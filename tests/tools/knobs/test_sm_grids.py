"""A grid of one program for each SM gets a factor, which the buffers of partial results follow."""

import ast
from dataclasses import replace

import pytest

from teco.dispatch.codegen.branches import TunedGpu
from teco.dispatch.plan import CallStructure, DispatchPlan, Leaf, Variant, Widening
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.tools.knobs import find_knobs
from teco.tools.knobs.tables.tabling import tabled, without_earlier_change
from teco.tools.tuner import tune
from tests.dispatch.builders import call, tensor, workload

COUNT = "torch.cuda.get_device_properties(x.device).multi_processor_count"
COLUMN_SUMS = f"""\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, parts, rows, cols, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.load(x + row * cols + at, at < cols, 0.0)
        total += values / tl.sqrt(tl.sum(values * values) + 1)
    tl.store(parts + tl.program_id(0) * cols + at, total, at < cols)


def f(x):
    rows, cols = x.shape
    programs = {COUNT}
    parts = torch.empty(programs, cols, device=x.device)
    kernel[(programs,)](x, parts, rows, cols, triton.next_power_of_2(cols))
    return parts.sum(0)
"""


SECOND_STAGE = """

@triton.jit
def finish(parts, out, count):
    while tl.load(out) < 0:
        pass
    tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 256), tl.arange(0, 256) < count, 0.0)))


def finished(parts):
    return parts
"""


def factors_in(source):
    return [knob for knob in find_knobs(source, None, "f").knobs if knob.name.endswith("PROGRAMS_PER_SM")]


def with_factor(source, factor=8):
    return find_knobs(source, None, "f").apply({"PROGRAMS_PER_SM": factor})


@pytest.mark.parametrize(
    ("given", "tuned"),
    [
        ("{}", "{} * 8"),
        ("2 * {}", "8 * {}"),
        ("min({}, rows)", "min({} * 8, rows)"),
        ("triton.cdiv({}, 2)", "triton.cdiv({} * 8, 2)"),
        ("rows // cols * {}", "rows // cols * ({} * 8)"),
        ("{} if x.is_cuda else 1", "{} * 8 if x.is_cuda else 1"),
    ],
)
@pytest.mark.parametrize("count", [COUNT, "get_num_sms()", "PROPERTIES['multiprocessor_count']"])
def test_the_factor_goes_where_the_count_is_read(count, given, tuned):
    assert with_factor(COLUMN_SUMS.replace(COUNT, given.format(count))) == COLUMN_SUMS.replace(
        COUNT, tuned.format(count)
    )


def test_a_count_that_is_read_twice_gets_one_factor():
    source = COLUMN_SUMS.replace("empty(programs", f"empty({COUNT}")
    assert with_factor(source).count(f"{COUNT} * 8") == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (COUNT, f"rows // {COUNT}"),
        (COUNT, f"4 if rows > {COUNT} else 1"),
        ("    tl.store(", "    while tl.atomic_add(parts, 0.0) < tl.num_programs(0):\n        pass\n    tl.store("),
        ("    tl.store(", "    is_last = tl.atomic_add(x, 1.0) == tl.num_programs(0) - 1\n    tl.store("),
        ("    return parts.sum(0)", "    finish[(1,)](parts, x, programs)\n    return x"),
        ("    return parts.sum(0)", "    finish[(programs,)](x, x, rows)\n    return x"),
        ("    return parts.sum(0)", "    kernel[(programs,)](parts, x, 256, cols, 64)\n    return x"),
        ("parts.sum(0)", "finished(parts)"),
        ("parts.sum(0)", "parts"),
    ],
    ids=[
        "it divides the grid",
        "it only chooses",
        "programs wait for each other",
        "the last program finishes",
        "a second kernel adds up the parts",
        "it sizes the grid of a kernel that waits",
        "each program reads the parts",
        "a helper gets the parts",
        "the caller gets the parts",
    ],
)
def test_other_uses_of_the_count_are_left_alone(old, new):
    assert factors_in(COLUMN_SUMS + SECOND_STAGE) and not factors_in(COLUMN_SUMS.replace(old, new) + SECOND_STAGE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return parts.sum(0)", "if cols:\n        parts = parts.sum(0)\n    return parts"),
        ("return parts.sum(0)", "return finished(torch.sum(parts, 0))"),
        ("kernel[(programs,)]", "def grid(meta):\n        return (programs,)\n\n    kernel[grid]"),
        ("tl.store(parts + tl.program_id(0) * cols", "tl.atomic_add(parts"),
    ],
)
def test_parts_that_torch_adds_up_may_be_more(old, new):
    assert factors_in(COLUMN_SUMS.replace(old, new) + SECOND_STAGE)


@pytest.mark.parametrize("given", ["{}", "rows // cols * {}", "{} * 2"])
def test_a_table_holds_the_factor_and_can_be_taken_out_again(given):
    source = COLUMN_SUMS.replace(COUNT, given.format(COUNT))
    work = workload([call(x=tensor(4096, 64))], source)
    variant = Variant("more", "", (CallStructure((), (), "x"),), widening=Widening(free=frozenset([("one kind", "x")])))
    plan, configs = DispatchPlan(Leaf("more"), (variant,)), {"more": {"PROGRAMS_PER_SM": 8}}
    patched = tabled(work, plan, find_knobs(source, None, "f"), configs, TunedGpu("a100", (8, 0), "estimated")).source
    assert '{"PROGRAMS_PER_SM": 8}' in patched and f'{COUNT} * tuned.get("PROGRAMS_PER_SM", ' in patched
    restored = without_earlier_change(patched, replace(work, patched=patched).target)
    assert ast.dump(ast.parse(restored).body[-1]) == ast.dump(ast.parse(source).body[-1])


@pytest.mark.slow
def test_the_tuner_fills_the_sms_when_rows_are_short(tmp_path, pool, virtual_gpu):
    spec = "target = f\ncases = [dict(rows=1 << 17, cols=128)]\ninputs = lambda rows, cols: torch.randn(rows, cols)\n"
    (file := tmp_path / "kernel.py").write_text(COLUMN_SUMS + spec)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        source = evaluator.workload.source
        tuning = tune(source, evaluator, evaluator.gpu, trials=3, seed=0)
        best = tuning.leaders[0]
        assert evaluator.verify(best.source, "full").status == "pass"
    assert tuning.start[0].time / best.profiles[0].time > 4
    assert find_knobs(source, tuning.start, "f").seen_in(best.profiles) == {"num_warps": 4} | best.config
