from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teco.dispatch.plan import ORIGINAL, BoundarySample, DispatchPlan
from teco.dispatch.regimes import plan_dispatch
from teco.records import codec
from teco.records.domain import Domain, SizeRule
from teco.records.timing import Duration, MixedTimingError
from tests.dispatch.builders import SMALL, call, finalist, matrix, ms, plan_for, tensor, workload

WIDTHS = workload([matrix(64, cols) for cols in (100, 1000, 10_000, 100_000)])


def choices(plan, work):
    return [plan.choose(case.call) for case in work.cases]


def test_two_winners_get_one_boundary_between_their_cases():
    plan = plan_for(WIDTHS, finalist("narrow", [0.5, 0.5, 0.9, 2]), finalist("wide", [2, 0.9, 0.5, 0.4]))
    assert choices(plan, WIDTHS) == ["narrow", "narrow", "wide", "wide"]
    (boundary,) = plan.boundaries()
    assert (boundary.expression, boundary.threshold, boundary.low, boundary.high) == (
        "x.shape[1]",
        4096,
        1,
        2,
    )
    assert [(r.name, r.description, r.cases) for r in plan.regimes()] == [
        ("narrow", "x.shape[1] is at most 4096", (0, 1)),
        ("wide", "x.shape[1] is above 4096", (2, 3)),
    ]
    assert plan.regimes()[0].speedup == pytest.approx(2)
    assert codec.loads(DispatchPlan, codec.dumps(plan)) == plan


def test_differences_within_the_margin_make_no_regime():
    plan = plan_for(WIDTHS, finalist("a", [0.50, 0.51, 0.50, 0.51]), finalist("b", [0.51, 0.50, 0.51, 0.50]))
    assert len(plan.variants) == 1
    assert not plan.boundaries()


def test_a_gain_within_the_margin_keeps_the_original():
    assert not plan_for(WIDTHS, finalist("a", [0.98] * 4)).variants
    assert plan_for(WIDTHS, finalist("a", [0.96] * 4)).variants
    assert plan_for(WIDTHS) == DispatchPlan()


def test_the_original_keeps_a_case_on_which_the_winner_is_slightly_slower():
    plan = plan_for(WIDTHS, finalist("a", [0.2, 0.2, 1.001, 0.2]))
    assert choices(plan, WIDTHS) == ["a", "a", ORIGINAL, "a"]


@pytest.mark.parametrize(("weights", "winner"), [([9, 1], "first"), ([1, 9], "second")])
def test_weights_decide_who_gets_the_only_place(weights, winner):
    work = workload([matrix(64, 100), matrix(64, 1000)], weights=weights)
    plan = plan_for(work, finalist("first", [0.5, 0.9]), finalist("second", [0.9, 0.5]), max_variants=1)
    assert [variant.name for variant in plan.variants] == [winner]


def test_a_product_is_used_where_no_single_size_tells_the_cases_apart():
    shapes = [(10, 1000), (1000, 10), (100, 100), (100, 1000), (1000, 100)]
    work = workload([matrix(*shape) for shape in shapes])
    plan = plan_for(work, finalist("small", [0.5, 0.5, 0.5, 2, 2]), finalist("large", [2, 2, 2, 0.5, 0.5]))
    assert [boundary.expression for boundary in plan.boundaries()] == ["x.numel()"]


def test_where_sizes_grow_together_the_boundary_is_on_their_product():
    work = workload([matrix(2, 128), matrix(4, 4096)])
    plan = plan_for(work, finalist("small", [0.5, 2]), finalist("large", [2, 0.5]))
    assert [boundary.expression for boundary in plan.boundaries()] == ["x.numel()"]


def test_cases_that_differ_only_in_dtype_are_told_apart_by_it():
    work = workload([matrix(64, 100), matrix(64, 100, dtype="float16")])
    both = [*SMALL, matrix(3, 17, dtype="float16")]
    plan = plan_for(work, finalist("a", [0.5, 2], verified=both), finalist("b", [2, 0.5], verified=both))
    assert choices(plan, work) == ["a", "b"]
    assert plan.regimes()[1].description == "the dtype of x is not float32"


def test_a_general_variant_serves_what_a_special_one_may_not():
    work = workload([matrix(64, cols) for cols in (96, 100, 960, 1001)])
    domain = Domain(sizes=(SizeRule("x.shape[1]", multiple_of=48),))
    special = finalist("unmasked", [0.3, None, 0.3, None], verified=[matrix(1, 48), matrix(3, 96)], domain=domain)
    plan = plan_for(work, special, finalist("general", [0.6] * 4))
    assert choices(plan, work) == ["unmasked", "general", "unmasked", "general"]
    assert [plan.choose(matrix(64, cols)) for cols in (480, 496)] == ["unmasked", "general"]


def test_cases_of_different_structure_share_a_tree():
    def calls(rows, cols):
        return [call(x=tensor(rows, cols), bias=None), call(x=tensor(1, rows, cols), bias=tensor(cols))]

    work = workload(calls(64, 100), signature="x, bias")
    verified = calls(3, 17) + calls(1, 1)
    plan = plan_for(work, finalist("a", [0.5, 2], verified=verified), finalist("b", [2, 0.5], verified=verified))
    assert choices(plan, work) == ["a", "b"]
    assert [regime.description for regime in plan.regimes()] == ["bias is None", "bias is not None"]


def crossing(costs, asked):
    """A probe over two cases of 100 and 100,000 columns."""

    def probe(low, high, fraction, names):
        asked.append((low, high, set(names)))
        cols = round(100 * 1000**fraction)
        return BoundarySample(matrix(64, cols), dict(zip(names, ms(*(costs(cols)[n] for n in names)), strict=True)))

    return probe


ENDS = workload([matrix(64, 100), matrix(64, 100_000)])


@pytest.mark.parametrize("crossover", [300, 30_000])
def test_probes_move_the_boundary_to_the_crossover(crossover):
    asked = []
    probe = crossing(lambda cols: {"a": 0.5, "b": 0.4 if cols > crossover else 0.6, ORIGINAL: 1}, asked)
    plan = plan_for(ENDS, finalist("a", [0.5, 0.9]), finalist("b", [0.9, 0.4]), probe=probe)
    assert crossover / 2 < plan.boundaries()[0].threshold < crossover * 2
    assert asked == [(0, 1, {"a", "b", ORIGINAL})] * 3


def test_the_original_keeps_a_middle_where_both_variants_lose():
    probe = crossing(lambda cols: {"a": 1.5, "b": None, ORIGINAL: 1}, [])
    plan = plan_for(ENDS, finalist("a", [0.5, 2]), finalist("b", [2, 0.4]), probe=probe)
    assert [plan.choose(matrix(64, cols)) for cols in (100, 3162, 100_000)] == ["a", ORIGINAL, "b"]


def test_a_probe_that_fails_leaves_the_boundary_in_the_middle():
    finalists = finalist("a", [0.5, 2]), finalist("b", [2, 0.4])
    assert plan_for(ENDS, *finalists, probe=lambda *_: None) == plan_for(ENDS, *finalists)


def test_a_variant_reaches_towards_its_fault_only_as_far_as_it_was_seen_to_run():
    finalists = finalist("a", [0.5, None]), finalist("b", [2, 0.6])
    assert plan_for(ENDS, *finalists).choose(matrix(64, 101)) == ORIGINAL
    probe = crossing(lambda cols: {"a": 0.5 if cols < 5000 else None, "b": 0.6, ORIGINAL: 1}, [])
    plan = plan_for(ENDS, *finalists, probe=probe)
    assert plan.choose(matrix(64, 3000)) == "a"
    assert all(plan.choose(matrix(64, cols)) != "a" for cols in range(3163, 100_000, 97))


def test_estimates_and_measurements_never_meet():
    measured = replace(finalist("a", [0.5] * 4), times=(Duration(0.5, "measured"),) * 4)
    with pytest.raises(MixedTimingError):
        plan_for(WIDTHS, measured)


@pytest.mark.parametrize(
    ("finalists", "margin", "message"),
    [
        ([finalist("a", [1] * 4)] * 2, 1.03, "distinct names"),
        ([finalist(ORIGINAL, [1] * 4)], 1.03, "distinct names"),
        ([finalist("a", [1] * 3)], 1.03, "each of the 4"),
        ([], 0.03, "at least 1"),
    ],
)
def test_misuse_is_named(finalists, margin, message):
    with pytest.raises(ValueError, match=message):
        plan_dispatch(WIDTHS, ms(1, 1, 1, 1), finalists, margin=margin)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_no_timed_case_is_ever_sent_to_a_fault_or_to_something_slower(data):
    size = st.sampled_from([1, 7, 64, 1000, 4096])
    shapes = data.draw(st.lists(st.tuples(size, size), min_size=1, max_size=12))
    row = st.lists(st.none() | st.floats(0.2, 2), min_size=len(shapes), max_size=len(shapes))
    times = {f"v{index}": data.draw(row) for index in range(data.draw(st.integers(1, 6)))}
    work = workload([matrix(*shape) for shape in shapes])
    plan = plan_for(work, *(finalist(name, row) for name, row in times.items()), max_variants=3)
    assert len(plan.variants) <= 3
    for index, name in enumerate(choices(plan, work)):
        assert name == ORIGINAL or (times[name][index] is not None and times[name][index] <= 1)
