import math
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from teco.hardware.gpus import find_gpu
from teco.records.timing import Duration
from teco.records.verdict import Fault, Verdict
from teco.tools.knobs import find_knobs
from teco.tools.tuner import tune
from teco.tools.tuner.space import ConfigSpace
from tests.tools.fake_judge import FakeJudge, launches_of, settings
from tests.tools.sources import AUTOTUNED_MATMUL, MATMUL, SCALE, SCALE_KERNEL

GPU = find_gpu("a100")
SMALL, LARGE = (2**16,), (2**24,)


def bowl(**best):
    """A time that grows with each doubling away from the best values."""
    return lambda values, sizes: 1 + 0.2 * sum(abs(math.log2(values[name] / best[name])) for name in best)


def run(source, judge, trials=16, **options):
    return tune(source, judge, GPU, trials=trials, **{"seed": 0, **options})


def test_finds_the_best_config_and_verifies_it():
    judge = FakeJudge(SCALE, [LARGE], bowl(BLOCK=2048, num_warps=8))
    seen = []
    tuning = run(SCALE, judge, on_trial=seen.append)
    (leader,) = tuning.leaders
    assert leader.config == {"BLOCK": 2048, "num_warps": 8}
    assert "BLOCK = 2048  # elements per program" in leader.source
    assert leader.source in judge.verified
    assert seen == list(tuning.trials) and len(seen) == 16
    assert max(map(len, judge.batches)) > 1


def test_trials_overrule_a_prior_that_is_wrong():
    judge = FakeJudge(MATMUL, [(4096,)], bowl(BM=16, BN=64, BK=16, num_warps=4))
    tuning = run(MATMUL, judge, trials=40)
    assert tuning.leaders[0].profiles[0].time.ms == 1


def test_the_source_itself_leads_when_nothing_beats_it_by_more_than_noise():
    judge = FakeJudge(SCALE, [LARGE], lambda values, sizes: 1.0 if values["BLOCK"] == 128 else 0.99)
    (leader,) = run(SCALE, judge).leaders
    assert (leader.source, leader.config) == (SCALE, {})


def test_each_case_keeps_its_own_leader_even_one_that_faults_elsewhere():
    def time(values, sizes):
        if sizes == SMALL:
            return "exception" if values["BLOCK"] > 1024 else bowl(BLOCK=256)(values, sizes)
        return bowl(BLOCK=4096)(values, sizes)

    leaders = run(SCALE, FakeJudge(SCALE, [SMALL, LARGE], time), trials=24).leaders
    assert {256, 4096} <= {leader.config["BLOCK"] for leader in leaders}
    assert all(profile.time for profile in leaders[0].profiles)


def test_more_programs_on_a_loop_are_expected_to_help_only_until_the_gpu_is_full():
    source = """
@triton.jit
def double(x, n, SPLITS: tl.constexpr):
    for start in range(tl.program_id(1) * 1024, n, SPLITS * 1024):
        at = tl.program_id(0) * n + start + tl.arange(0, 1024)
        tl.store(x + at, 2 * tl.load(x + at))


def run(x, rows, n):
    SPLITS = 2
    double[(rows, SPLITS)](x, n, SPLITS=SPLITS)
"""
    start = FakeJudge(source, [(4, 2**22), (4096, 2**16)]).profile([source])[0]
    space = ConfigSpace(find_knobs(source, start, "run"), start, GPU, None)
    rows = np.array([space.row({"SPLITS": splits}) for splits in (2, 64)], dtype=float)
    few_rows, many_rows = (np.exp(space.outlook(rows, case).log_cycles) for case in range(2))
    assert few_rows[0] > 4 * few_rows[1] and many_rows[0] < 1.2 * many_rows[1]


def test_aims_at_the_given_cases():
    def time(values, sizes):
        return bowl(BLOCK=256 if sizes == SMALL else 8192)(values, sizes)

    tuning = run(SCALE, FakeJudge(SCALE, [SMALL, LARGE], time), cases=[1])
    assert tuning.leaders[0].config["BLOCK"] == 8192
    assert all(len(trial.profiles) == 2 for trial in tuning.trials)


def test_a_knob_that_changes_the_answer_is_bounded_and_the_budget_goes_elsewhere():
    judge = FakeJudge(MATMUL, [(4096,)], bowl(BM=128, BN=128, BK=128), right=lambda values: values["BK"] == 32)
    tuning = run(MATMUL, judge, trials=24)
    assert tuning.leaders[0].config.items() >= {"BM": 128, "BN": 128, "BK": 32}.items()
    assert sum(trial.config["BK"] > 32 for trial in tuning.trials) <= 6


def test_a_knob_that_shapes_the_result_is_left_alone_after_one_failure():
    judge = FakeJudge(MATMUL, [(4096,)], bowl(BM=128, BN=128, BK=128), right=lambda values: values["BK"] == 32)
    judge.wrong = "wrong_structure"
    trials = run(MATMUL, judge, trials=24).trials
    changed = [place for place, trial in enumerate(trials) if trial.config["BK"] != 32]
    assert changed and changed[-1] - changed[0] < 3  # one batch


def test_knobs_that_are_wrong_only_together_never_lead():
    judge = FakeJudge(MATMUL, [(4096,)], bowl(BM=128, BN=128), right=lambda values: values["BM"] * values["BN"] <= 8192)
    config = run(MATMUL, judge, trials=24).leaders[0].config
    assert config["BM"] * config["BN"] == 8192


def test_a_source_that_is_wrong_or_cannot_run_gets_no_trials():
    for judge in (
        FakeJudge(SCALE, [LARGE], right=lambda values: False),
        FakeJudge(SCALE, [LARGE], lambda *_: "crash"),
    ):
        tuning = run(SCALE, judge)
        assert not tuning.trials and not tuning.leaders and len(tuning.start) == 1


def test_hints_go_first_whatever_the_kernel_was_called():
    hints = [{"other.BLOCK": 4, "UNKNOWN": 7}, {"UNKNOWN": 1}, {"BLOCK": 4}, {"BLOCK": 3}, {"num_warps": 32}]
    trials = run(SCALE, FakeJudge(SCALE, [LARGE]), hints=hints).trials
    assert [trial.config for trial in trials[:2]] == [
        {"BLOCK": 4, "num_warps": 4},
        {"BLOCK": 128, "num_warps": 32},
    ]


@pytest.mark.parametrize("source", [MATMUL, AUTOTUNED_MATMUL])
def test_families_limit_the_knobs(source):
    tuning = run(source, FakeJudge(source, [(4096,)]), families=frozenset({"warps_and_stages"}), trials=6)
    assert {name for trial in tuning.trials for name in trial.config} == {"num_warps", "num_stages"}
    assert {trial.profiles[0].launches[0].constants["BM"] for trial in tuning.trials} == {
        settings(launches_of(source, 64))["BM"]
    }


def test_a_small_space_ends_early_and_nothing_is_tried_twice():
    tuning = run(SCALE, FakeJudge(SCALE, [LARGE]), families=frozenset({"warps_and_stages"}))
    assert sorted(trial.config["num_warps"] for trial in tuning.trials) == [1, 2, 8, 16, 32]


def test_caps_beyond_every_case_count_as_one_config():
    source = SCALE.replace("= 128", "= min(triton.next_power_of_2(n), 1024)")
    tuning = run(source, FakeJudge(source, [(16,)]), families=frozenset({"tile_sizes"}))
    assert sorted(trial.config["BLOCK"] for trial in tuning.trials) == [1, 2, 4, 8]


def test_configs_that_cannot_fit_are_never_compiled():
    hints = [{"BM": 512, "BN": 512, "num_warps": 1}, {"BM": 256, "BK": 256, "num_stages": 8, "num_warps": 8}]
    judge = FakeJudge(MATMUL, [(8192,)], bowl(BM=512, BN=512, BK=512, num_stages=8, num_warps=1))
    for trial in run(MATMUL, judge, trials=30, hints=hints).trials:
        m, n, k, warps, stages = trial.config.values()
        assert m * n <= 255 * 32 * warps
        assert (m + n) * k * 2 * max(1, stages - 1) <= GPU.max_shared_per_block


def test_a_binary_seen_before_is_no_new_leader_however_fast_it_times():
    class OneBinary(FakeJudge):
        def _profile(self, source, sizes):
            profile = super()._profile(source, sizes)
            return replace(profile, launches=tuple(replace(launch, binary="same") for launch in profile.launches))

    judge = OneBinary(SCALE, [LARGE], lambda values, sizes: 1.0 if values["num_warps"] == 4 else 0.5)
    tuning = run(SCALE, judge, families=frozenset({"warps_and_stages"}))
    assert [leader.config for leader in tuning.leaders] == [{}]
    assert len(tuning.trials) == 3


def test_stops_when_asked_and_keeps_what_it_has():
    seen = []
    judge = FakeJudge(SCALE, [LARGE], lambda values, sizes: 1.0 if values["BLOCK"] == 128 else 0.5)
    tuning = run(SCALE, judge, on_trial=seen.append, should_stop=lambda: bool(seen))
    assert len(tuning.trials) == 3 and tuning.leaders[0].config


def test_the_same_seed_and_answers_give_the_same_trials():
    # Two launches make the space too large to list, so that it is sampled.
    source = MATMUL + "    matmul[grid](x, x, x, n, n, n, BM=64, BN=64, BK=16)\n"
    first, again, other = (
        run(source, FakeJudge(source, [(2048,)], bowl(BM=128)), trials=6, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_config_is_not_compiled_for_the_one_case_that_it_is_too_large_for():
    source = SCALE.replace("= 128", "= triton.next_power_of_2(n)").replace("triton.cdiv(n, BLOCK)", "1")
    timed = []
    judge = FakeJudge(
        source, [(128,), (16384,)], lambda values, sizes: timed.append((values["num_warps"], *sizes)) or 1.0
    )
    trials = {trial.config["num_warps"]: trial.profiles for trial in run(source, judge).trials}
    assert trials[1][0].time and trials[1][1].fault.kind == "out_of_resources"
    assert (1, 16384) not in timed and (8, 16384) in timed


def test_a_value_that_the_source_keeps_refusing_is_given_up():
    def time(values, sizes):
        return "exception" if values["BK"] > 32 else bowl(BM=128, BN=128)(values, sizes)

    tuning = run(MATMUL, FakeJudge(MATMUL, [(4096,)], time), trials=24)
    assert tuning.leaders[0].profiles[0].time.ms == 1
    assert sum(trial.config["BK"] > 32 for trial in tuning.trials) <= 6


def test_a_source_without_knobs_leads_untried():
    source = SCALE.replace("128", "n").replace("n):", "n, **options):").replace("=BLOCK)", "=BLOCK, **options)")
    tuning = run(source, FakeJudge(source, [LARGE]))
    assert not tuning.trials and [leader.source for leader in tuning.leaders] == [source]


def test_one_trial_in_four_is_a_plain_neighbour_of_the_leader():
    trials = run(MATMUL, FakeJudge(MATMUL, [(4096,)], bowl(BM=32, BN=32)), trials=12).trials
    given = {"BM": 32, "BN": 32, "BK": 32, "num_warps": 4, "num_stages": 3}
    octaves = [sum(abs(math.log2(trial.config[name] / given[name])) for name in given) for trial in trials]
    assert octaves[0] > 1 and max(octaves[3::4]) <= 1


def test_a_search_goes_on_from_its_earlier_trials_without_repeating_them():
    judge = FakeJudge(MATMUL, [(4096,)], bowl(BM=16, BN=64, BK=16, num_warps=4))
    before = run(MATMUL, judge, trials=6)
    earlier = [trial.config for trial in before.trials]
    after = run(MATMUL, judge, trials=12, earlier=earlier, neighbours=6)
    assert len(after.trials) == 12 and not any(trial.config in earlier for trial in after.trials)
    assert after.leaders[0].profiles[0].time.ms < before.leaders[0].profiles[0].time.ms
    assert run(MATMUL, judge, trials=0, earlier=earlier).leaders == before.leaders


def test_a_batch_does_not_spend_trials_on_one_tile_at_several_depths():
    trials = run(MATMUL, FakeJudge(MATMUL, [(4096,)]), trials=3).trials
    assert len({str(trial.config | {"num_stages": 0}) for trial in trials}) == 3


def test_tile_sizes_that_compile_only_when_equal_are_changed_together():
    def time(values, sizes):
        return bowl(BM=128, BN=128)(values, sizes) if values["BM"] == values["BN"] else "compile_error"

    tuning = run(MATMUL, FakeJudge(MATMUL, [(4096,)], time), trials=15)
    assert sum(trial.config["BM"] != trial.config["BN"] for trial in tuning.trials) <= 4
    assert tuning.leaders[0].config.items() >= {"BM": 128, "BN": 128}.items()


@pytest.mark.parametrize("launches", [1, 2])
def test_tile_sizes_that_are_right_only_when_equal_are_changed_together(launches):
    source = MATMUL + "    matmul[grid](x, x, x, n, n, n, BM=32, BN=32, BK=32)\n" * (launches - 1)

    class Judge(FakeJudge):
        def verify(self, source, tier="quick"):
            seen = [settings([each]) for each in launches_of(source, 64)]
            sizes = {each["BK"] for each in seen} if launches > 1 else {seen[0][name] for name in ("BM", "BN", "BK")}
            return Verdict("pass") if len(sizes) == 1 else Verdict("fail", (Fault("wrong_gradient", "parted"),))

    judge = Judge(source, [(4096,)], bowl(BK=64))
    leader = run(source, judge, trials=24).leaders[0]
    assert leader.profiles[0].time.ms == 1 and judge.verify(leader.source).status == "pass"


def test_a_knob_that_was_frozen_at_a_value_that_then_fails_keeps_its_own():
    start = FakeJudge(MATMUL, [(4096,)]).profile([MATMUL])[0]
    space = ConfigSpace(find_knobs(MATMUL, start), start, GPU, None)
    space.freeze(0, 64)
    space.bound(0, 64)
    assert {*space.candidates([space.origin], np.random.default_rng(0))[:, 0]} == {32}


def test_the_first_neighbours_go_to_the_launch_that_takes_the_time():
    brief = SCALE_KERNEL.replace("scale", "brief")
    source = f"{brief}\n\n{SCALE}    brief[(triton.cdiv(4096, 256),)](x, 4096, BLOCK=256)\n"
    source = source.replace("BLOCK = 128", "BLOCK = 1024")
    trials = run(source, FakeJudge(source, [(2**26,)]), trials=4, neighbours=4).trials
    assert {(each.config["brief.BLOCK"], each.config["brief.num_warps"]) for each in trials} == {(256, 4)}


def test_the_last_trial_joins_the_best_numbers_of_each_kernel(monkeypatch):
    class Judge(FakeJudge):
        def profile(self, sources, cases=None):
            found = super().profile(sources, cases)
            return [
                tuple(replace(p, time=Duration(sum(map(cost, p.launches)), "estimated")) for p in each)
                for each in found
            ]

    def cost(launch):
        """No prior could know these."""
        return estimate(GPU, launch.resources, launch.work).ms

    def estimate(gpu, resources, work):
        return SimpleNamespace(ms=1 + zlib.crc32(repr((resources.num_warps, work.programs)).encode()) % 97)

    monkeypatch.setattr("teco.tools.tuner.recombining.estimate_launch", estimate)
    others = {"second": "3 * n", "third": "5 * n"}
    source = "".join(SCALE_KERNEL.replace("scale", name) for name in others) + SCALE
    source += "".join(f"    {name}[(triton.cdiv({n}, 256),)](x, {n}, BLOCK=256)\n" for name, n in others.items())
    tuning = run(source, Judge(source, [LARGE]), trials=4)
    *before, last = [tuning.start[0], *(trial.profiles[0] for trial in tuning.trials)]
    best = sum(min(cost(each.launches[kernel]) for each in before) for kernel in range(3))
    assert len(before) == 4 and last.time.ms == best < min(each.time.ms for each in before)


def test_a_kernel_that_the_aimed_cases_do_not_launch_keeps_its_numbers():
    host = "    if n < 99:\n        return scale[(triton.cdiv(n, 128),)](x, n, BLOCK=128)\n    grid ="
    source = SCALE_KERNEL + MATMUL.replace("    grid =", host)
    trials = run(source, FakeJudge(source, [(50,), (4096,)]), trials=6, cases=[1]).trials
    assert {(each.config["scale.BLOCK"], each.config["scale.num_warps"]) for each in trials} == {(128, 4)}
