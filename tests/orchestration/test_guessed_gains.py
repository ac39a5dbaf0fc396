"""An estimate is never below the necessary traffic, and a gain that rests on a new guess is not claimed."""

import dataclasses

import pytest

from teco.evaluation.evaluator import doubtful_guess
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.orchestration.optimize import optimize
from teco.records.timing import Duration
from teco.records.work import GUESSED_ACCESS, GUESSED_ATOMIC
from tests.hardware.test_roofline import profile
from tests.orchestration.test_runs import one_rewrite, with_model
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

WITH_TILES = [
    ("out_ptr, size,", "out_ptr, tiles, size,"),
    ("(x, out, x.numel()", "(x, out, tiles, x.numel()"),
]


def test_a_rewrite_that_is_faster_only_under_a_new_guess_does_not_win(tmp_path, around, small):
    counter = ("    BLOCK = 32", "    BLOCK = 1024\n    tiles = torch.zeros(1, dtype=torch.int32, device=x.device)")
    with one_rewrite(*WITH_TILES, counter, ("tl.program_id(0)", "tl.atomic_add(tiles, 1)")) as server:
        result = optimize(kernel_file(tmp_path), with_model(small, server, trials=0), around)
    assert (result.speedup, result.patch) == (1.0, None)
    assert "rests on a guess" in result.reason and "the atomic on line" in result.reason
    assert any("no gain is claimed for" in note for note in result.notes)
    attempts = around.store.find_run(result.run_id).attempts
    [own] = [attempt for attempt in attempts if attempt.strategy.origin == "model"]
    assert (own.outcome, own.speedup) == ("no_gain", None)  # so it supports no lesson, for or against


def test_indices_that_an_earlier_kernel_writes_are_a_guess_and_keep_the_floor(tmp_path, pool):
    numbering = """
    @triton.jit
    def number(tiles):
        tl.store(tiles + tl.program_id(0), tl.program_id(0))
    """
    tiles = "tiles = torch.empty(triton.cdiv(x.numel(), BLOCK), dtype=torch.int32, device=x.device)"
    launch = ("    scale_kernel[", f"    {tiles}\n    number[(len(tiles),)](tiles)\n    scale_kernel[")
    lookup = ("tl.program_id(0) * BLOCK", "tl.load(tiles + tl.program_id(0)) * BLOCK")
    edits = (*WITH_TILES, ("BLOCK = 32", "BLOCK = 4096"), launch, lookup, ("1 << 20", "1 << 28"))
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, *edits, then=numbering)), pool=pool) as evaluator:
        [original] = evaluator.baseline
        assert original.launches[1].work.guesses
        assert 1 < original.time.ms / (8 * 2**28 / evaluator.gpu.bandwidth_gbps / 1e6) < 1.5


def timed(ms, *guesses, timing="estimated"):
    return dataclasses.replace(profile(0, guesses=guesses), time=Duration(ms, timing))


def test_guesses_are_compared_by_kind_and_only_between_estimates():
    gather, moved, ticket = GUESSED_ACCESS.format(3), GUESSED_ACCESS.format(40), GUESSED_ATOMIC.format(3)
    assert doubtful_guess(timed(1, moved), timed(2, gather)) is None
    assert doubtful_guess(timed(1, moved, ticket), timed(2, gather)) == ticket
    assert doubtful_guess(timed(3, ticket), timed(2)) is None
    assert doubtful_guess(timed(1, ticket, timing="measured"), timed(2, timing="measured")) is None
