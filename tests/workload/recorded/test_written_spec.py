"""What a recorded spec builds: the recorded calls at their own sizes, and valid ones at any other."""

import contextlib
import inspect
import itertools
import types

import pytest
import torch
import triton.language as tl

from teco.records.jobs.recording import LogEntry
from teco.worker.recorder.call_log import CallLog
from teco.workload.recorded.recording import Recording
from teco.workload.recorded.spec import write_spec
from teco.workload.unfilled import unfilled_lines
from tests.workload.recorded.programs import spec_names


@pytest.fixture
def spec_of(tmp_path):
    def build(function, *calls, execute=True, benchmarked=(), **options):
        log = CallLog(tmp_path)
        for place, call in enumerate([*calls, *benchmarked]):
            with (
                log.benchmark_point() if place >= len(calls) else contextlib.nullcontext(),
                log.call(inspect.signature(function), *((call, {}) if isinstance(call, tuple) else ((), call))),
            ):
                pass
        recording = Recording(tmp_path, LogEntry(file="f.py", module="f", name="f"))
        with (tmp_path / "calls.jsonl").open("rb") as lines:
            recording.read_on(lines)
        return spec_names(recording, **options) if execute else write_spec(recording, 6, "free", "side.npz")

    return build


def resized(spec, *sizes):
    """Calls with every combination of these sizes."""
    case = spec["cases"][0]
    names = [name for name, value in case.items() if type(value) is int]
    for values in itertools.product(sizes, repeat=len(names)):
        yield spec["inputs"](**case | dict(zip(names, values, strict=True)))


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "padded": lambda x: x[:, :, :7],
    "packed": lambda x: x[:, :2],
    "stepped": lambda x: x[..., ::2].transpose(0, 1),
    "expanded": lambda x: x[:, :1].expand(5, 9, 12).transpose(0, 2),
    "column": lambda x: x[:, :, 0],
    "scalar": lambda x: x[0, 0, 0],
}


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "bool", "float8_e4m3fn"])
@pytest.mark.parametrize("view", VIEWS)
def test_strides_and_integer_contents_come_back(spec_of, view, dtype):
    given = VIEWS[view]((torch.arange(360) % 97).reshape(5, 6, 12).to(getattr(torch, dtype)))
    spec = spec_of(lambda x: None, (given,))
    (built,) = spec["inputs"](**spec["cases"][0])
    assert (built.shape, built.stride(), built.dtype) == (given.shape, given.stride(), given.dtype)
    assert given.is_floating_point() or torch.equal(built, given)
    assert all(x.is_contiguous() == given.is_contiguous() for (x,) in resized(spec, 3, 20))


def test_indices_stay_in_range_and_keep_their_padding(spec_of):
    labels = torch.tensor([-100, 900, 900, 17] * 256)
    spec = spec_of(lambda logits, labels: None, (torch.randn(1024, 2000, requires_grad=True), labels))
    assert torch.equal(spec["inputs"](**spec["cases"][0])[1], labels)
    for logits, built in resized(spec, 1, 3, 64, 1500):
        assert logits.requires_grad and logits.is_leaf and len(built) == len(logits)
        assert built[0] == -100 and built.max() < logits.shape[1]


def test_offsets_still_cover_their_tensor(spec_of):
    given = (torch.randn(300), torch.randn(3, 7), torch.tensor([0, 10, 200, 300]), 190)
    spec = spec_of(lambda x, state, starts, longest: None, given)
    assert spec["inputs"](**spec["cases"][0])[2].tolist() == [0, 10, 200, 300]
    for x, state, starts, longest in resized(spec, 1, 2, 9, 500):
        assert (len(starts), starts[0], starts[-1], longest) == (len(state) + 1, 0, len(x), starts.diff().max())
        assert starts.diff().min() >= (len(x) >= len(state))


def test_slots_stay_distinct(spec_of):
    slots = torch.arange(40).flip(0) * 2
    spec = spec_of(lambda cache, slots: None, (torch.randn(100), slots))
    assert torch.equal(spec["inputs"](**spec["cases"][0])[1], slots)
    for cache, built in resized(spec, 3, 50, 200):
        assert built.max() < len(cache) and len(built.unique()) == min(len(built), len(cache))


def test_integers_follow_sizes_unless_they_mean_something_else(spec_of):
    x = torch.randn(2, 48)[:, :16]
    spec = spec_of(lambda x, n, stride, total, dim, other, y: None, (x, 16, 48, 32, 2, 7, x))
    for x, *numbers, y in resized(spec, 3, 5):
        assert numbers == [x.shape[1], x.stride(0), x.numel(), 2, 7] and y is x


def test_sizes_can_be_tied_or_fixed(spec_of):
    call = (torch.randn(5, 64), torch.randn(32))
    tied = spec_of(lambda x, cos: None, call, freedom="tied")
    assert all(x.shape[1] == 2 * len(cos) for x, cos in resized(tied, 3, 8))
    fixed = spec_of(lambda x, cos: None, call, freedom="fixed")
    assert fixed["cases"] == [{}] and fixed["inputs"]()[0].shape == (5, 64)


def test_floats_keep_their_sign_and_scale_and_are_never_constant(spec_of):
    ramp = torch.linspace(0, 1, 4000)
    spec = spec_of(lambda *tensors: None, (-ramp / 8, ramp + 3, (ramp - 0.5) / 100, ramp * 0, ramp * torch.nan))
    gate, variance, weight, *others = spec["inputs"](**spec["cases"][0])
    assert -0.13 < gate.min() < gate.max() <= 0 and 3 <= variance.min() < variance.max() <= 4
    assert 0.002 < weight.std() < 0.004 and all(0.8 < other.std() < 1.2 for other in others)


def test_a_length_that_grows_is_timed_at_a_typical_value_and_checked_at_both_ends(spec_of):
    spec = spec_of(lambda cache, length: None, *[(torch.ones(4096), length) for length in range(1, 3000)])
    timed, checked = ([spec["inputs"](**case)[1] for case in spec[name]] for name in ("cases", "checks"))
    assert (timed, spec["weights"], sorted(checked)) == ([1449], [2999], [1, 1449, 2897])
    assert spec["written"].notes[0].startswith("`length` kept changing")


@pytest.mark.parametrize("how", ["calls", "benchmarked"])
def test_a_length_stays_inside_a_cache_that_checks_shrink(spec_of, how):
    calls = [(torch.ones(5, 4096), length, 64) for length in range(1, 3000, 100)]
    spec = spec_of(lambda cache, length, block: None, *calls * (how == "calls"), benchmarked=calls * (how != "calls"))
    case = spec["cases"][-1]
    assert spec["inputs"](**case)[1] > 1000
    assert spec["inputs"](**case | {"cache_dim0": 2, "cache_dim1": 33})[1:] == (32, 64)


def test_the_extremes_are_checked_in_whatever_order_they_came_and_a_tie_goes_to_the_middle(spec_of):
    spec = spec_of(
        lambda x, n: None, *[(torch.ones(3), 2**power) for power in (9, 20, 4, *range(5, 9), *range(10, 20))]
    )
    assert sorted(spec["inputs"](**case)[1] for case in spec["checks"]) == [2**4, 2**12, 2**20]
    assert [spec["inputs"](**case)[1] for case in spec["cases"]] == [2**12]


def test_a_step_count_makes_one_case_of_each_shape_and_is_not_taken_for_a_size(spec_of):
    calls = [(torch.ones(8 if step % 20 == 5 else 64), step) for step in range(100)]
    spec = spec_of(lambda x, step: None, *calls)
    assert spec["weights"] == [95, 5] and all(spec["inputs"](**case)[1] != 64 for case in spec["cases"])


def test_a_benchmark_that_sweeps_an_integer_is_timed_over_its_whole_range(spec_of):
    x = torch.ones(4096)
    steps, sweep = [(x[:5], step) for step in range(20)], [(x, 100 * point) for point in range(1, 32)]
    spec = spec_of(lambda x, window: None, *steps, benchmarked=sweep, most_cases=4)
    assert [spec["inputs"](**case)[1] for case in spec["cases"]] == [100, 1100, 2100, 3100]


def test_random_integers_do_not_fill_the_log(spec_of, tmp_path):
    numbers = (2 ** torch.randint(40, (500, 3), generator=torch.Generator().manual_seed(0))).tolist()
    spec = spec_of(lambda x, a, b, c: None, *[(torch.ones(3), *each) for each in numbers])
    assert spec["weights"] == [500] and (tmp_path / "calls.jsonl").read_text().count('"arguments"') <= 40


def test_calls_are_weighted_and_the_rare_ones_are_left_out(spec_of):
    sizes = [3] * 2 + [4] * 5 + [5] + [0]
    calls = [dict(x=torch.ones(size), rate=0.1 + step, seed=step, mode="a\"\n'") for step, size in enumerate(sizes)]
    spec = spec_of(lambda x, *, rate, seed, mode: None, *calls, most_cases=2)
    built = [spec["inputs"](**case) for case in spec["cases"]]
    assert [(len(each["x"]), each["rate"], each["seed"]) for each in built] == [(4, 2.1, 2), (3, 0.1, 0)]
    assert spec["weights"] == [5, 2] and built[0]["mode"] == "a\"\n'"
    assert [note[:12] for note in spec["written"].notes] == ["2 of 3 disti", "1 call was l"]


def test_calls_of_different_forms_share_one_spec(spec_of):
    options = {"shape": [torch.float16, None], 3: float("inf")}
    spec = spec_of(lambda torch, more=None: None, (torch.ones(4), 1), (torch.ones(4), 0), (torch.ones(2, 3), options))
    built = [spec["inputs"](**case) for case in spec["cases"]]
    assert [(x.shape, more) for x, more in built] == [((4,), 1), ((4,), 0), ((2, 3), options)]


def test_what_cannot_be_recorded_is_left_to_the_user(spec_of):
    written = spec_of(lambda x, layer: None, (torch.ones(4), torch.nn.ReLU()), execute=False)
    assert len(unfilled_lines(written.source)) == 1 and "layer is a ReLU" in written.notes[0]
    assert written.unrecordable == written.notes[:1]


def test_masks_and_missing_values_keep_their_share(spec_of):
    logits = torch.randn(4000).masked_fill(torch.arange(4000) % 4 == 0, -torch.inf)
    spec = spec_of(lambda *tensors: None, (logits, logits.nan_to_num(neginf=torch.nan)))
    masked, missing = spec["inputs"](**spec["cases"][0])
    assert 900 < (masked == -torch.inf).sum() < 1100 and 900 < missing.isnan().sum() < 1100


def test_functions_triton_dtypes_and_plain_objects_come_back(spec_of):
    batch = types.SimpleNamespace(lengths=torch.tensor([1, 0]), causal=True)
    spec = spec_of(lambda x, act, dtype, batch: None, (torch.ones(4), torch.nn.functional.silu, tl.bfloat16, batch))
    _, act, dtype, built = spec["inputs"](**spec["cases"][0])
    assert (act, dtype, built.lengths.tolist(), built.causal) == (torch.nn.functional.silu, tl.bfloat16, [1, 0], True)


def test_tied_sizes_follow_a_block_size_among_the_arguments(spec_of):
    call = (torch.randn(3, 7168), torch.randn(3, 56), [128, 128])
    spec = spec_of(lambda x, scales, block: None, call, freedom="tied")
    assert all(x.shape[1] == 128 * scales.shape[1] for x, scales, _ in resized(spec, 2, 5))


def test_small_sizes_are_not_tied_by_chance(spec_of):
    spec = spec_of(lambda q, k: None, (torch.randn(2, 8, 100), torch.randn(3, 4)), freedom="tied")
    assert sorted(spec["cases"][0].values()) == [2, 3, 4, 8, 100]
