import pytest
from pytest import approx

from teco.hardware.gpus import DEFAULT_GPU as A100
from teco.hardware.roofline import floor_ms, roofline
from teco.records.kernel import Location
from teco.records.profile import CaseProfile, Launch
from teco.records.timing import Duration
from teco.records.work import KernelWork, Resources, TorchOp

ONE_MS_OF_BYTES = 2_039_000_000


def profile(io_bytes, ms=2.0, torch_ops=(), **work):
    resources = Resources(32, 0, 0, 4, 3)
    launch = Launch(Location("k.py", 1), (), (1, 1, 1), {}, {}, {}, resources, "", KernelWork(1, **work))
    return CaseProfile("case", Duration(ms, "measured"), None, (launch,), torch_ops, io_bytes)


def test_needless_traffic_does_not_raise_the_bound():
    copy = TorchOp("aten.clone", ONE_MS_OF_BYTES, ONE_MS_OF_BYTES)
    result = roofline(A100, profile(ONE_MS_OF_BYTES, torch_ops=(copy,), unique_bytes=ONE_MS_OF_BYTES))
    assert (result.bound, result.ms, result.share) == ("memory", approx(1), approx(0.5))


def test_an_input_that_is_mostly_unread_does_not_raise_it_either():
    assert roofline(A100, profile(50 * ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES)).ms == approx(1)


@pytest.mark.parametrize(
    ("kind", "bits", "ms"), [("tensor_flops", 16, 1), ("tensor_flops", 8, 0.5), ("fma_dot_flops", 32, 1)]
)
def test_dots_are_bounded_by_the_tensor_cores(kind, bits, ms):
    result = roofline(A100, profile(1000, dot_bits=bits, **{kind: 312e9}))
    assert (result.bound, result.ms) == ("compute", approx(ms, rel=0.01))


def test_a_tiny_call_is_bound_by_its_launch():
    result = roofline(A100, profile(64, ms=0.001, unique_bytes=64))
    assert (result.bound, result.share) == ("launch", 1)


def test_a_profile_without_a_time_reaches_nothing():
    assert roofline(A100, CaseProfile("case")).share == 0


def test_the_floor_lies_well_below_the_roofline():
    assert 0.4 < floor_ms(A100, profile(ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES)) < 0.5


def test_no_floor_rests_on_a_guess_or_on_data_that_fit_in_l2():
    assert floor_ms(A100, profile(ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES, guesses=("a mask",))) == 0
    assert floor_ms(A100, profile(A100.l2_bytes, unique_bytes=A100.l2_bytes)) == 0


def test_a_rewrite_may_leave_out_as_many_bytes_as_the_masks_discard_and_no_more():
    def floor(unmasked, share):
        original = profile(ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES, unmasked=unmasked)
        return floor_ms(A100, original, profile(ONE_MS_OF_BYTES, unique_bytes=share * ONE_MS_OF_BYTES))

    assert floor(1.0, 0.01) == floor(0.2, 1.0) > 0.4
    assert 0.08 < floor(0.2, 0.01) == floor(0.2, 0.2) < 0.1


def test_a_rewrite_whose_traffic_rests_on_a_guess_keeps_the_originals_floor():
    original = profile(ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES, unmasked=0.2)
    guessed = profile(ONE_MS_OF_BYTES, unique_bytes=ONE_MS_OF_BYTES, guesses=("a mask",))
    assert floor_ms(A100, original, guessed) == floor_ms(A100, original) > 0.4
