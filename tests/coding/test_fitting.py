from collections import Counter

import numpy as np
import pytest

import backtrail as bt
from backtrail.coding import coding_of
from tests.builders import make_episodes


def fitted(episodes, gamma=0.5):
    return coding_of([episodes], episodes.spec, gamma)


def test_numbers_are_standardised_and_missing_ones_flagged():
    coding = fitted(make_episodes([4], x=[1, 3, np.nan, 2]))
    coded = coding.encode({"x": np.array([3, np.nan])}, 2)["numbers"]
    assert coded == pytest.approx(np.array([[1 / np.sqrt(2 / 3), 0], [0, 1]]))


def test_bad_number_does_not_flatten_the_other_values():
    x = np.linspace(0, 1, 100)
    x[6] = 1e30
    coded = fitted(make_episodes([1] * 100, x=x)).encode({"x": x}, 100)["numbers"][:, 0]
    assert np.isfinite(coded).all()
    assert coded[99] - coded[0] > 0.5


def test_a_feature_that_grows_along_equal_episodes_is_not_taken_for_outliers():
    x = np.tile([0, 1000, 2000, 3000, 4000], 10_000) + np.linspace(0, 1, 50_000)
    assert fitted(make_episodes([5] * 10_000, x=x)).scale == pytest.approx([x.std()])


def test_statistics_of_parts_merge_to_those_of_the_whole():
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, (90, 2))
    episodes = make_episodes([3] * 30, x=x, reward=rng.normal(size=90))
    parts = [episodes.take(np.arange(7)), episodes.take(np.arange(7, 30))]
    merged = coding_of(parts, episodes.spec, 0.5)
    assert merged.centre == pytest.approx(x.mean(0))
    assert merged.scale == pytest.approx(x.std(0))
    ending = np.tile([0.5, 0.5, 1], 30)
    offset = episodes.reward.mean() / ending.mean()
    assert merged.value_offset == pytest.approx(offset)
    assert merged.reward_scale == pytest.approx((episodes.reward - offset * ending).std())


def test_action_bounds_scale_to_the_unit_range():
    prices = np.array([[300.0], [400], [450], [500]])
    coding = fitted(make_episodes([4], action=prices))
    assert coding.scale_actions(prices).ravel().tolist() == [-1, 0, 0.5, 1]


def test_unseen_category_has_a_code_of_its_own():
    logs = bt.read({"plan": ["free", "paid"], "action": ["a", "b"], "reward": [0, 1]})
    unseen = Counter()
    plans = np.array(["free", "paid", "trial", "student"])
    free, paid, trial, student = fitted(logs.load()).encode({"plan": plans}, 4, unseen=unseen)[
        "categories"
    ][:, 0]
    assert trial == student
    assert len({free, paid, trial}) == 3
    assert unseen == {"plan": 2}
