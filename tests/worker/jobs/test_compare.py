"""The comparison, on tensors where fixed tolerances go wrong."""

import pytest
import torch

from teco.evaluation.verification.tolerance import Tolerance, epsilon
from teco.records.jobs.probe import POISON_LARGE, Effect, Pairing
from teco.worker.inputs.arguments import tensor_meta
from teco.worker.jobs.compare import _as_if_rounded_alike, compare_pairing
from teco.worker.jobs.tensor_files import MAX_STORED_ELEMENTS, write_tensor
from teco.worker.tracing.operators import OperatorWatch
from teco.worker.tracing.trace import Trace, recording


@pytest.fixture
def violation(tmp_path):
    torch.manual_seed(0)

    def stored(name, tensor):
        shape, _ = write_tensor(tensor, tmp_path / name)
        return Effect("result", "result", tensor_meta(tensor), file=str(tmp_path / name), stored_shape=shape)

    def judge(expected, actual, **others):
        runs = {name: stored(name, tensor) for name, tensor in others.items()}
        found = compare_pairing(Pairing(stored("expected", expected), stored("actual", actual), **runs))
        return Tolerance(tensor_meta(expected).dtype, epsilon("float32"), 1.0).violation(found)

    return judge


def test_zeros_do_not_pass_for_a_wide_softmax(violation):
    expected = torch.rand(2, 500_000).softmax(1)
    assert expected.max() < 1e-5
    assert violation(expected, torch.zeros_like(expected))
    assert violation(expected, expected.nextafter(torch.tensor(1.0))) is None


def test_a_wrong_factor_is_not_hidden_by_the_noise_of_bfloat16(violation):
    exact = torch.randn(64, 64)
    expected, noisy = (((1 + noise * torch.randn(64, 64)) * exact).bfloat16() for noise in (0.0, 0.02))
    assert violation(expected, noisy, perturbed=noisy) is None
    assert "scaled by 4.0%" in violation(expected, (exact * 1.04).bfloat16(), perturbed=noisy)


def test_one_wrong_element_among_many_is_found(violation):
    expected = torch.randn(512, 512).half()
    actual = expected.clone()
    actual[300, 7] += 0.05
    assert "element [300, 7]" in violation(expected, actual)


def test_a_row_of_small_values_is_not_hidden_by_large_ones(violation):
    expected = torch.randn(8, 64) * torch.logspace(0, -7, 8)[:, None]
    actual = expected.clone()
    actual[-1] *= 1.01
    assert violation(expected, actual)


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_non_finite_values_must_stay_in_place(odd, violation):
    expected = torch.tensor([odd, 1.0, 2.0])
    assert violation(expected, expected.clone()) is None
    assert "NaN or Inf" in violation(expected, expected.roll(1))


def test_integers_are_exact_at_any_size(violation):
    assert "1 of 2 elements differ" in violation(torch.tensor([2**60, 1]), torch.tensor([2**60 + 1, 1]))


def test_a_reference_lets_a_candidate_be_better_than_the_original_but_not_much_worse(violation):
    truth = torch.randn(64, 64, dtype=torch.float64)
    original = (truth * 1.001).float()
    assert violation(original, truth.float(), reference=truth) is None
    assert violation(original, (truth * 1.004).float(), reference=truth)


def test_the_end_of_a_huge_tensor_is_in_its_sample(violation):
    expected = torch.ones(MAX_STORED_ELEMENTS + 12_345, dtype=torch.float16)
    actual = expected.clone()
    actual[-1] = 0
    assert violation(expected, actual)


def test_a_guard_band_shows_a_write_past_the_end():
    watch = OperatorWatch(POISON_LARGE, guard_bands=True)
    with watch, recording(Trace()):
        tensor = torch.empty(10, dtype=torch.int32)
    assert (tensor == 0x5A5A5A5A).all()
    assert not watch.overruns()
    tensor.as_strided([11], [1]).zero_()
    assert watch.overruns() == ["a int32 tensor of shape [10]"]


def test_roundings_that_share_an_integer_may_each_go_their_own_way():
    expected, up, down = (torch.tensor([values]) for values in ([0xB1, 2, 7], [0xC1, 4, 7], [0xB0, 2, 7]))
    honest, wrong = torch.tensor([[0xC0, 3, 7]]), torch.tensor([[0x31, 5, 8]])
    assert torch.equal(_as_if_rounded_alike(honest, expected, [up, down]), expected)
    assert torch.equal(_as_if_rounded_alike(wrong, expected, [up, down]), wrong)
