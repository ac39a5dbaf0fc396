"""Finishing never loses a sound result."""

import dataclasses

import pytest

from teco.dispatch.nearby_calls import with_sizes
from teco.dispatch.plan import ORIGINAL
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.errors import TecoError
from teco.records.run.journal import read_journal
from teco.records.run.state import RunState
from teco.records.verdict import Fault
from tests.orchestration.finishing.given_variants import edited, finished
from tests.small_kernel import kernel_file

CRASH = Fault("crash", "segmentation fault")


@pytest.fixture
def softmax(evaluator_for, virtual_gpu):
    return evaluator_for("softmax", virtual_gpu)


def with_block(evaluator, block):
    return edited(evaluator.workload.source, ("BLOCK=1024", f"BLOCK={block}"))


def served(evaluator, emitted):
    return [emitted.plan.choose(item.call) for item in evaluator.workload.cases]


def test_a_timing_that_crashes_once_is_taken_again(softmax, tmp_path):
    crashes = iter([CRASH])
    variants = {"fast": (with_block(softmax, 512), [2, 2, 2])}
    emitted, notes = finished(softmax, tmp_path, variants, crash=lambda job: next(crashes, None))
    assert (served(softmax, emitted), notes) == (["fast"] * 3, [])


def test_a_timing_that_always_crashes_costs_only_its_case(softmax, tmp_path):
    variants = {"fast": (with_block(softmax, 512), [2, 2, 2])}
    emitted, notes = finished(softmax, tmp_path, variants, crash=lambda job: CRASH if job.cases[0].index == 0 else None)
    assert served(softmax, emitted) == [ORIGINAL, "fast", "fast"]
    assert [bool(each) for each in emitted.confirmations] == [False, True, True]
    assert "could not be timed on rows=8, cols=50000: crash: segmentation fault" in notes[0]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_nodes_with_the_same_code_lose_a_gain_together(softmax, tmp_path, is_wrong):
    variants = dict.fromkeys(["first", "twin"], (with_block(softmax, 512), [2, 2, 2]))
    faults = (Fault("wrong_values", "off by 3"),) * is_wrong
    finished(
        softmax,
        tmp_path,
        variants,
        faults_of=lambda _: faults,
        crash=lambda job: None if job.cases[0].index else CRASH,
        tiers=["full"],
    )
    state = RunState(read_journal(tmp_path / "run.journal.jsonl"))
    first, twin = (state.speedups([node]) for node in state.nodes.values())
    assert first == twin and not twin[0] and bool(twin[1]) != is_wrong


@pytest.mark.parametrize("raises", [False, True], ids=["fault", "error"])
def test_the_faulty_variant_is_left_out_though_it_serves_the_most_cases(softmax, tmp_path, raises):
    def faults_of(source):
        is_faulty = "_softmax_config" in source and '"BLOCK": 256' in source
        if is_faulty and raises:
            raise TecoError("comparing results failed")
        return (Fault("wrong_values", "off by 3"),) * is_faulty

    variants = {"faulty": (with_block(softmax, 256), [0.5, 3, 3]), "sound": (with_block(softmax, 512), [3, 0.5, 0.5])}
    emitted, notes = finished(softmax, tmp_path, variants, faults_of=faults_of)
    assert served(softmax, emitted) == ["sound", ORIGINAL, ORIGINAL]
    assert [note.partition(",")[0] for note in notes] == ["faulty is left out"]


def test_a_corner_that_the_original_refuses_too_narrows_nothing(evaluator_for, virtual_gpu, tmp_path, monkeypatch):
    evaluator = evaluator_for("decay_scan", virtual_gpu)
    refusing = (
        "def decay_scan(x, gate):\n",
        "def decay_scan(x, gate):\n    assert x.shape[1] > 1 or x.shape[0] < 16, 'no'\n",
    )
    original = edited(evaluator.workload.source, refusing)
    monkeypatch.setattr(evaluator.harness, "original", dataclasses.replace(evaluator.harness.original, source=original))
    monkeypatch.setattr(evaluator, "workload", dataclasses.replace(evaluator.workload, source=original, host=None))
    emitted, notes = finished(evaluator, tmp_path, {"fast": (edited(original, ("=128", "=256")), [2])})
    assert (served(evaluator, emitted), notes) == (["fast"], [])
    assert "the original refuses too: AssertionError: no" in emitted.not_checked[-1]


# Half of each row, so that some sizes that are no power of two compile.
HALF_ROWS = (
    ("+ tl.arange(0, BLOCK)", "+ tl.arange(0, BLOCK // 2)"),
    ("BLOCK = 32", "x, BLOCK = x.contiguous(), x.shape[1]"),
    ("torch.empty_like(x)", "x.new_zeros(x.shape)"),
    ("size=1 << 20", "rows=4096, size=64"),
    ("inputs(size)", "inputs(rows, size)"),
    ("randn(size)", "randn(rows, size)"),
)


def test_a_size_that_neither_compiles_for_does_not_cost_the_rewrite_those_that_both_do(tmp_path, pool, virtual_gpu):
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, *HALF_ROWS), gpu=virtual_gpu), pool=pool) as evaluator:
        variant = edited(evaluator.workload.source, ("    at = ", "    three = 3\n    at = "), ("x * 3", "x + x + x"))
        emitted, notes = finished(evaluator, tmp_path, {"fast": (variant, [2])})
        [timed] = evaluator.workload.cases
    assert (
        notes == [] and emitted.plan.choose(with_sizes(timed.call, {"x.shape[0]": 4096, "x.shape[1]": 128})) == "fast"
    )
