import numpy as np
import pytest

from teco.dispatch.decision_tree import Cut, fit_tree, round_between


def fit(times, features, **options):
    times, features = np.array(times, dtype=float), np.array(features, dtype=float)
    options = {"margin": 1.03, "max_options": 4, **options}
    return fit_tree(times, features.reshape(len(times), -1), np.ones(len(times)), **options)


def leaves(node):
    return leaves(node.below) + leaves(node.above) if isinstance(node, Cut) else [node]


def predict(node, row):
    while isinstance(node, Cut):
        node = node.below if row[node.feature] <= node.threshold else node.above
    return node


def test_it_recovers_a_planted_rule_from_noisy_times():
    random = np.random.default_rng(0)
    features = random.integers(1, 1000, size=(600, 5))
    planted = np.where(features[:, 1] <= 300, 4, np.where(features[:, 3] <= 700, 9, 17))
    times = random.uniform(1.2, 2.0, size=(600, 29))
    times[np.arange(600), planted] = random.uniform(0.99, 1.01, size=600)
    tree = fit(times, features)
    assert sorted(leaves(tree)) == [4, 9, 17]
    assert [predict(tree, row) for row in features] == list(planted)


@pytest.mark.parametrize("side", [2, 8])
def test_it_finds_two_cuts_where_neither_pays_alone(side):
    grid = [(a, b) for a in range(1, side + 1) for b in range(1, side + 1)]
    wanted = [int((a <= side / 2) == (b <= side / 2)) for a, b in grid]
    tree = fit([[1 + option, 2 - option] for option in wanted], grid)
    assert [predict(tree, row) for row in grid] == wanted


def test_noise_alone_makes_no_regimes():
    times = np.random.default_rng(1).uniform(1.0, 1.025, size=(200, 10))
    assert not isinstance(fit(times, range(200)), Cut)


def test_it_uses_no_more_options_than_allowed():
    times = 2 - np.eye(6)
    assert len(set(leaves(fit(times, range(6), max_options=6)))) == 6
    assert len(set(leaves(fit(times, range(6), max_options=2)))) == 2


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(128, 50_000, 2048), (64, 128, 64), (7, 8, 7), (100, 127, 112), (-1, 1, 0)]
)
def test_a_threshold_is_round_and_keeps_both_sides(low, high, expected):
    assert round_between(low, high) == expected


def test_of_two_options_within_the_margin_the_one_that_is_faster_on_its_own_problems_wins():
    original, general, for_small, for_large = [1, 1], [0.77, 0.6], [0.7, 1], [1, 0.3]
    times = np.transpose([original, general, for_small, for_large])
    assert leaves(fit(times, [1, 2], margin=1.22, fallback=0)) == [2, 3]


def test_an_option_that_needs_no_branch_wins_by_any_gain_beyond_the_margin():
    def chosen(best_gain):
        times = [[1, 1]] * 5 + [[1, 1 / best_gain]]
        return fit(times, range(1, 7), margin=1.25, fallback=0)

    assert (chosen(1.24), chosen(1.26)) == (0, 1)
