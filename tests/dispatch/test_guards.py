import pytest

from teco.dispatch.plan import ORIGINAL
from teco.records.calls import Argument
from teco.records.domain import Domain, SizeRule
from tests.dispatch.builders import SMALL, call, finalist, matrix, plan_for, tensor, workload
from tests.dispatch.norm_calls import ACCEPTED, REFUSED, norm_plan


def winner(timed, verified, times=None, signature="x", **options):
    work = workload(timed, signature=signature)
    return plan_for(work, finalist("v", times or [0.5] * len(timed), verified=verified, **options))


@pytest.mark.parametrize("name", ACCEPTED)
def test_calls_like_the_verified_ones_reach_the_variant(name):
    assert norm_plan()[1].choose(ACCEPTED[name]) == "fast"


@pytest.mark.parametrize("name", REFUSED)
def test_whatever_was_not_verified_goes_to_the_original(name):
    assert norm_plan()[1].choose(REFUSED[name]) == ORIGINAL


def test_sizes_that_were_always_round_must_stay_round():
    powers = winner([matrix(64, 1024)], [matrix(3, 16), matrix(1, 64)])
    assert [powers.choose(matrix(3, cols)) for cols in (128, 192, 8)] == ["v", ORIGINAL, ORIGINAL]
    multiples = winner([matrix(64, 1024)], [matrix(3, 16), matrix(1, 48)])
    assert [multiples.choose(matrix(3, cols)) for cols in (192, 200)] == ["v", ORIGINAL]


def test_the_corner_between_a_tall_case_and_a_wide_one_is_not_served():
    plan = winner([matrix(65_536, 128), matrix(8, 50_000)], SMALL)
    assert plan.choose(matrix(4096, 4096)) == "v"
    assert plan.choose(matrix(65_536, 50_000)) == ORIGINAL  # its offsets would overflow int32


def test_a_fault_between_two_good_cases_takes_out_the_whole_gap():
    plan = winner([matrix(8, cols) for cols in (100, 1000, 10_000)], SMALL, [0.5, None, 0.5])
    assert [plan.choose(matrix(8, n)) for n in (100, 101, 9_999, 10_000)] == ["v", ORIGINAL, ORIGINAL, "v"]


def test_a_fault_in_one_dtype_limits_only_that_dtype():
    timed = [matrix(8, 100), matrix(8, 5000), matrix(8, 5000, dtype="float16")]
    plan = winner(timed, [*SMALL, matrix(3, 17, dtype="float16")], [0.5, None, 0.5])
    assert plan.choose(matrix(8, 2000, dtype="float16")) == "v"
    assert plan.choose(matrix(8, 2000)) == ORIGINAL


def test_the_domain_holds_even_where_calls_outside_it_matched():
    domain = Domain((SizeRule("x.shape[1]", multiple_of=5, min=10, max=500),), contiguous=("x",))
    verified = [*SMALL, matrix(1, 15), matrix(3, 15, strides=(1, 3))]
    plan = winner([matrix(8, 400), matrix(8, 1000)], verified, domain=domain)
    assert plan.choose(matrix(3, 55)) == "v"
    outside = [matrix(3, 17), matrix(3, 5), matrix(8, 1000), matrix(3, 15, strides=(1, 3))]
    assert {plan.choose(item) for item in outside} == {ORIGINAL}


def test_integers_keep_their_ties_to_the_tensors():
    def add(n, count=None, half=None):
        return call(x=tensor(n, 6), count=count or 6 * n, y=tensor(half or 2 * n))

    plan = winner([add(1000)], [add(1), add(7)], signature="x, count, y")
    assert [plan.choose(c) for c in (add(50), add(50, count=7), add(50, half=50))] == [
        "v",
        ORIGINAL,
        ORIGINAL,
    ]


def test_a_float_that_never_varied_is_pinned():
    def scaled(rows, scale):
        return call(x=tensor(rows), scale=scale)

    plan = winner([scaled(999, 0.5)], [scaled(1, 0.5), scaled(3, 0.5)], signature="x, scale")
    assert [plan.choose(scaled(9, scale)) for scale in (0.5, 0.25)] == ["v", ORIGINAL]


def test_a_win_that_the_checks_do_not_cover_is_given_up_and_explained():
    plan = winner([matrix(8, 100, dtype="float16")], SMALL)
    assert not plan.variants
    assert plan.notes == ("v is faster on case 0, but it was verified only where x.dtype == torch.float32",)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        (Argument("option", "object", value="<function <lambda>"), "the value of option"),
        (Argument("option", "object", value="Holder(tensor([1.]))"), "the value of option"),
        (Argument("option[print(1)]", "scalar", value=1), "that a guard can recognise"),
    ],
)
def test_an_argument_that_no_guard_can_recognise_keeps_the_original(argument, words):
    calls = [call(x=tensor(5), option=argument)]
    plan = winner(calls, calls, signature="x, option")
    assert not plan.variants
    assert words in plan.notes[0]


def test_tensors_that_always_had_one_shape_must_keep_it():
    def add(x, y):
        return call(x=tensor(*x), y=tensor(*y))

    plan = winner([add((99, 99), (99, 99))], [add((1, 1), (1, 1)), add((3, 7), (3, 7))], signature="x, y")
    assert [plan.choose(add((5, 9), y)) for y in ((5, 9), (1, 9), (5, 1))] == ["v", ORIGINAL, ORIGINAL]


@pytest.mark.parametrize(
    ("rule", "inside", "outside"),
    [(SizeRule("n", multiple_of=16), (4, 8), (3, 3)), (SizeRule("n", max=4096), (32, 128), (4, 4096))],
)
def test_the_domain_holds_for_an_integer_that_is_tied_to_a_tensor(rule, inside, outside):
    def flat(rows, cols):
        return call(x=tensor(rows, cols), n=rows * cols)

    timed, verified = [flat(64, 64), flat(1, 4096)], [flat(16, 3), flat(3, 16), flat(1, 16)]
    plan = winner(timed, verified, signature="x, n", domain=Domain((rule,)))
    assert [plan.choose(flat(*shape)) for shape in (inside, outside)] == ["v", ORIGINAL]


def test_padded_rows_do_not_vouch_for_leading_axes_that_cannot_be_merged():
    def heads(*shape, strides=None):
        return call(x=tensor(*shape, strides=strides))

    padded, swapped, cropped = (heads(2, 3, 5, strides=each) for each in ((24, 8, 1), (5, 10, 1), (50, 5, 1)))
    plan = winner([heads(9, 99, 99)], [heads(1, 1, 1), padded])
    assert [plan.choose(each) for each in (padded, swapped, cropped)] == ["v", ORIGINAL, ORIGINAL]
    assert winner([heads(9, 99, 99)], [heads(1, 1, 1), swapped]).choose(swapped) == "v"
