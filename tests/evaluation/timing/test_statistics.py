import numpy as np

from benchmarks.false_gains import noisy_times
from teco.evaluation.timing.statistics import assess_gain, run_off
from teco.records.jobs.protocol import PairedTimes


def share_claimed(speedup):
    random = np.random.default_rng(0)
    return np.mean([assess_gain(noisy_times(random, speedup)).claimed for _ in range(200)])


def test_noise_is_not_a_gain_and_a_real_gain_is_found():
    assert share_claimed(1.0) < 0.02
    assert share_claimed(1.1) > 0.9


def test_a_gain_under_three_percent_is_not_claimed_however_steady():
    assert not assess_gain(PairedTimes("measured", (1.02,) * 30, (1.0,) * 30, (1.02,) * 30)).claimed


def test_a_gain_no_larger_than_the_controls_is_not_claimed():
    assert not assess_gain(PairedTimes("measured", (1.1,) * 30, (1.0,) * 30, (0.99,) * 30)).claimed


def test_a_run_off_finds_the_faster_contender_behind_a_lucky_one():
    truth, asked = {"lucky": 1.0, "good": 0.9, "slow": 2.0}, []

    def retime(name, cases):
        asked.append(name)
        return [truth[name]]

    means = run_off({"lucky": [0.88, None], "good": [0.95, 1.0], "slow": [2.0, None]}, retime)
    assert means["good"][0] < means["lucky"][0]
    assert (means["lucky"][1], "slow" in asked) == (None, False)
