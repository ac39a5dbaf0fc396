"""A guard keeps only what trials have not shown to be needless."""

from dataclasses import replace

import pytest

from teco.dispatch.conditions import AnyOf, Within
from teco.dispatch.plan import NO_GAIN, ORIGINAL, Widening
from teco.dispatch.routes import served_in_words
from teco.dispatch.widening import widened, without_losses
from tests.dispatch.builders import call, finalist, matrix, plan_for, tensor, workload

TIMED, VERIFIED = (matrix(64, 1024),), (matrix(1, 16), matrix(4, 32))


def plan_with(*free, timed=TIMED, verified=VERIFIED, **trials):
    widening = Widening(free=frozenset((each, "") if isinstance(each, str) else each for each in free), **trials)
    fast = replace(finalist("fast", [0.5] * len(timed), verified=verified), widening=widening)
    signature = ", ".join(timed[0].tensors())
    return widened(without_losses(plan_for(workload(timed, signature=signature), fast), timed), timed)


@pytest.mark.parametrize(
    ("freedom", "other"),
    [
        ("any dtype", matrix(64, 1024, dtype="bfloat16")),
        ("any layout", matrix(64, 1024, strides=(3072, 1))),
        ("gradients", matrix(64, 1024, requires_grad=True)),
        (("larger", "x.shape[0]"), matrix(2**20, 1024)),
        (("smaller", "x.shape[1]"), matrix(64, 2)),
        (("ragged", "x.shape[0]"), matrix(63, 1024)),
    ],
)
def test_a_condition_goes_only_with_its_own_evidence(freedom, other):
    assert plan_with().choose(other) == ORIGINAL and "verified only where" in plan_with().why_not(other)
    assert plan_with(freedom).choose(other) == "fast"


def test_a_dtype_that_matched_is_admitted_without_the_others():
    plan = plan_with(matched=(matrix(4, 32, dtype="float16"),))
    assert [plan.choose(matrix(64, 1024, dtype=each)) for each in ("float16", "bfloat16")] == ["fast", ORIGINAL]


def test_an_expected_loss_becomes_one_round_limit():
    far = (matrix(256, 1024), matrix(1024, 1024))
    plan = plan_with(("larger", "x.shape[0]"), launched=far, slower=far[1:])
    assert (plan.choose(far[0]), plan.why_not(far[1])) == ("fast", NO_GAIN)
    assert next(served_in_words(plan)).startswith("fast: calls where x.shape[0] <= 512 and ")


def test_a_dtype_is_kept_out_only_at_the_sizes_where_it_loses():
    timed = (matrix(4096, 64), matrix(64, 4096))
    short, long = (matrix(*each.tensors()["x"].shape, dtype="bfloat16") for each in timed)
    plan = plan_with("any dtype", timed=timed, matched=(short,), launched=(short, long), slower=(long,))
    assert [plan.choose(each) for each in (*timed, short, long)] == ["fast", "fast", "fast", ORIGINAL]
    assert "x.shape[1] <= 512" in next(served_in_words(plan))


def test_sizes_that_happened_to_be_equal_each_keep_the_limit():
    def pair(first, second):
        return call(a=tensor(first), b=tensor(second))

    plan = plan_with("unequal sizes", timed=(pair(64, 64),), verified=(pair(1, 1), pair(17, 17)))
    assert [plan.choose(pair(5, size)) for size in (60, 65)] == ["fast", ORIGINAL]


@pytest.mark.parametrize("failed", [matrix(64, 1024, dtype="float16"), matrix(128, 1024)])
def test_no_evidence_admits_a_call_that_did_not_launch(failed):
    widening = Widening((failed,), (failed,), free=frozenset([("any dtype", ""), ("larger", "x.shape[0]")]))
    fast = replace(finalist("fast", [0.5], verified=VERIFIED), widening=widening, unlaunchable=(failed,))
    plan = widened(plan_for(workload(TIMED), fast), TIMED)
    assert (plan.choose(TIMED[0]), plan.choose(failed)) == ("fast", ORIGINAL)


def test_a_guard_that_is_narrowed_twice_keeps_only_the_tighter_limit():
    ran, failed = (matrix(96, 1024), matrix(300, 1024), matrix(900, 1024)), (matrix(800, 1024), matrix(200, 1024))
    fast = replace(finalist("fast", [0.5], verified=VERIFIED), widening=Widening(ran, ran), unlaunchable=failed)
    [form] = plan_for(workload(TIMED), fast).variants[0].forms
    assert [each for each in form.conditions if isinstance(each, AnyOf)] == [AnyOf((Within(("x.shape[0]",), max=96),))]
